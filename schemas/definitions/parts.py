"""Field types that the definitions of apps and tools share."""

import difflib
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

import jsonpointer
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    SecretStr,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from stepline.schemas import formats
from stepline.schemas.errors import DefinitionError
from stepline.schemas.settings import NAME_PATTERN
from stepline.schemas.support import exact_json, expressions, hosts, secrets, shapes
from stepline.schemas.support.json_schemas import SchemaFile

DAY = 86_400
MAX_SECONDS = 3650 * DAY
EVENT_VARIABLES = ("event", "key", "attributes", "headers")
TASK_VARIABLES = ("event", "events", "key", "identity", "results", "memory")
CALL_VARIABLES = (*TASK_VARIABLES, "arguments")


class Definition(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True
    )

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_keys(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            if not any(
                e["type"] == "extra_forbidden" and len(e["loc"]) == 1 for e in error.errors()
            ):
                raise
            problems = [cls._with_suggestion(problem) for problem in error.errors()]
            raise ValidationError.from_exception_data(
                cls.__name__, problems, hide_input=True
            ) from None

    @classmethod
    def _with_suggestion(cls, problem: ErrorDetails) -> InitErrorDetails:
        message, place = problem["msg"], problem["loc"]
        if problem["type"] == "extra_forbidden" and len(place) == 1:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            nearest = difflib.get_close_matches(str(place[0]).lower(), known, n=1)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"known keys: {', '.join(known)}"
            message = f"unknown key; {hint}"
        explained = PydanticCustomError(problem["type"], "{message}", {"message": message})
        return {"type": explained, "loc": place, "input": problem["input"]}


class OneOf(Definition):
    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"give exactly one of: {', '.join(type(self).model_fields)}")
        return self


def import_object(reference: str) -> Any:
    if ":" not in reference:
        raise ValueError(f"expected module:name, got '{reference}'")
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        problem = secrets.describe_in_code(error)
        raise ValueError(f"cannot import '{reference}': {problem}") from None


def _function(value: Any) -> Any:
    function = import_object(value) if isinstance(value, str) else value
    if not callable(function):
        hint = "; wrap a framework's agent in durable()" * (type(function).__name__ == "Agent")
        raise ValueError(f"expected a function, or module:function{hint}")
    return function


class Checked(dict[str, Any]):
    """A JSON Schema that we made, and that may be too large to check again at every start."""


def _shape(value: Any) -> Any:
    if isinstance(value, Checked):
        return dict(value)
    if isinstance(value, dict):
        schema = exact_json.loads(exact_json.dumps(value))
        shapes.check_schema(schema)
        return schema
    model = import_object(value) if isinstance(value, str) else value
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError("expected a JSON Schema, a pydantic model, or module:Model")
    return model


def _beside_the_app(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."), path).resolve()


def _shape_or_file(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Path) or (isinstance(value, str) and value.lower().endswith(".json")):
        value = {"file": value}
    if not (isinstance(value, dict) and "file" in value):
        return value if isinstance(value, SchemaFile) else _shape(value)
    options = dict(value)
    if options.keys() - {"file", "folder", "folder_uri"} or not all(
        isinstance(item, str | Path) for item in options.values()
    ):
        raise ValueError("a schema file takes the text of 'file', 'folder' and 'folder_uri'")
    for name in options.keys() & {"file", "folder"}:
        options[name] = _beside_the_app(Path(options[name]), info)
    source = SchemaFile(**options)
    shapes.check_schema(source)
    return source


def _codec(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, formats.Codec):
        return value
    if not isinstance(value, str | Path):
        raise ValueError("expected the path of an .avsc, .proto or .json file")
    try:
        return formats.from_file(value, _beside_the_app(Path(), info))
    except DefinitionError as error:
        raise ValueError(str(error)) from None


def _header_value(value: Any) -> str:
    if not isinstance(value, str | int):
        raise ValueError('expected text; put quotes around a placeholder, as in "{name}"')
    text = str(value).strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("only printable ASCII can be sent in a header")
    return text


def _pointer(value: str) -> str:
    if value and not value.startswith("/"):
        raise ValueError(f"expected a JSON Pointer, such as /{value}")
    try:
        jsonpointer.JsonPointer(value)
    except jsonpointer.JsonPointerException:
        raise ValueError("in a JSON Pointer, write '~' as '~0'") from None
    return value


def _secret(value: SecretStr) -> SecretStr:
    text = _header_value(value.get_secret_value())
    secrets.remember(text)
    return SecretStr(text)


def _signing_secret(value: SecretStr) -> SecretStr:
    encoded = value.get_secret_value().removeprefix("whsec_")
    if not re.fullmatch(r"[A-Za-z0-9+/]{22,}={0,2}", encoded) or len(encoded.rstrip("=")) % 4 == 1:
        raise ValueError("expected 16 or more bytes in base64, as from `openssl rand -base64 32`")
    return value


def rule(*variables: str) -> PlainValidator:
    def validate(value: Any) -> Any:
        if not isinstance(value, str) and not callable(value):
            raise ValueError("expected a CEL expression as text, or a function")
        expressions.check(value, variables)
        return value

    return PlainValidator(validate)


Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Json = Annotated[Any, AfterValidator(lambda value: exact_json.round_trip(value)[1])]
TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Pointer = Annotated[str, AfterValidator(_pointer)]
Secret = Annotated[SecretStr, AfterValidator(_secret)]
SigningSecret = Annotated[Secret, AfterValidator(_signing_secret)]
Function = Annotated[Callable[..., Any] | str, PlainValidator(_function)]
ShapeSource = Annotated[dict[str, Any] | type[BaseModel] | str, PlainValidator(_shape)]
ShapeOrFile = Annotated[
    dict[str, Any] | type[BaseModel] | SchemaFile | str | Path, PlainValidator(_shape_or_file)
]
CodecFile = Annotated[formats.Codec, PlainValidator(_codec, json_schema_input_type=str)]
LocalPath = Annotated[Path, AfterValidator(_beside_the_app)]
HttpUrl = Annotated[str, AfterValidator(lambda text: hosts.check_url(text))]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
Headers = Annotated[
    dict[HeaderName, Annotated[str, PlainValidator(_header_value)]],
    AfterValidator(secrets.remember_named),
]
Backoff = Annotated[list[Annotated[float, Field(ge=0, le=DAY)]], Field(min_length=1)]
