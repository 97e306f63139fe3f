"""Reads a Python function as a tool: its name, its arguments, and its return type."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Generic, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from typing_extensions import TypeVar

from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import Shape

Resources = TypeVar("Resources", default=Any, covariant=True)

# Keeps names such as `json` or `copy` clear of BaseModel's own.
_PREFIX = "given_"


@dataclass(frozen=True, slots=True)
class CallContext(Generic[Resources]):
    """Given to a Python tool that has a parameter of this type. The model does not see it."""

    task_id: str
    tool: str
    round: int
    idempotency_key: str
    headers: dict[str, str] = field(repr=False)
    user: str | None = None
    tenant: str | None = None
    scope: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False)
    #: What the app's lifespan gave.
    resources: Resources = field(default=None, repr=False)  # type: ignore[assignment]


def underlying(function: Any) -> Any:
    """The function that a partial or a callable object stands for."""
    while isinstance(function, partial):
        function = function.func
    is_plain = inspect.isroutine(function) or inspect.isclass(function)
    return function if is_plain or hasattr(function, "__qualname__") else function.__call__


def name_of(function: Any) -> str:
    own = underlying(function)
    return type(own.__self__).__name__ if own.__name__ == "__call__" else str(own.__name__)


def description_of(function: Any) -> str:
    own = underlying(function)
    is_bare_call = own.__name__ == "__call__" and not own.__doc__
    return inspect.getdoc(type(own.__self__) if is_bare_call else own) or ""


def hints_of(function: Any) -> dict[str, Any]:
    own = underlying(function)
    return {"return": own} if inspect.isclass(own) else get_type_hints(own, include_extras=True)


def _is_context(hint: Any) -> bool:
    kind = get_origin(hint)
    return CallContext in (hint, kind) or (
        kind is not list and CallContext in map(_bare, get_args(hint))
    )


def _bare(hint: Any) -> Any:
    return get_origin(hint) or hint


class Signature:
    """Raises NameError for a type that is not defined, and else DefinitionError."""

    def __init__(self, name: str, function: Callable[..., Any], *, has_contract: bool) -> None:
        try:
            own, hints = underlying(function), hints_of(function)
            if (
                inspect.isclass(own)
                or inspect.isgeneratorfunction(own)
                or inspect.isasyncgenfunction(own)
            ):
                raise TypeError("it must be a function that returns its result")
            if "return" not in hints:
                raise TypeError("it needs a return type, which is its contract")
            self.return_type = hints["return"]
            # What a partial has fixed is not the model's to choose.
            fixed = function.keywords if isinstance(function, partial) else {}
            parameters = [
                p for p in inspect.signature(function).parameters.values() if p.name not in fixed
            ]
            self.context_names = [p.name for p in parameters if _is_context(hints.get(p.name))]
            # By its own name, the name under which each argument is sent.
            self.sent_as: dict[str, str] = {}
            fields = {
                _PREFIX + p.name: self._field(p, hints)
                for p in parameters
                if p.name not in self.context_names
            }
            self.arguments = Shape(
                create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            )
            self.parameters, self.returns = self.arguments.schema, Shape(self.return_type)
            if not has_contract and _allows_anything(self.returns.schema):
                raise TypeError(
                    "its return type lists no fields. Return a pydantic model or a TypedDict, "
                    "or set `contract` to its fields or to unchecked"
                )
        except (TypeError, ValueError, PydanticUserError) as error:
            raise DefinitionError(f"The tool '{name}' cannot be used: {error}") from None

    def _field(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
        key, default = parameter.name, parameter.default
        if key not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise TypeError(f"its parameter '{key}' must have a type and be passable by name")
        hint = hints[key]
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], parameter.empty
        alias = FieldInfo.from_annotation(hint).validation_alias
        names = [*alias.choices] if isinstance(alias, AliasChoices) else [alias or key]
        if not isinstance(names[0], str) or names[0] in self.sent_as.values():
            raise TypeError(f"the alias of its parameter '{key}' must be a plain name of its own")
        self.sent_as[key] = names[0]
        hint = Annotated[hint, Field(validation_alias=AliasChoices(*names, key) if alias else key)]
        return hint if default is parameter.empty else (hint, default)

    def keywords(self, arguments: dict[str, Any], context: CallContext) -> dict[str, Any]:
        """What the function is called with. Raises ValueError."""
        given = {key.removeprefix(_PREFIX): value for key, value in self.arguments.parse(arguments)}
        return given | dict.fromkeys(self.context_names, context)


def _allows_anything(schema: dict[str, Any]) -> bool:
    if "anyOf" in schema or "items" in schema:
        return any(map(_allows_anything, schema.get("anyOf") or [schema["items"]]))
    return not schema or (schema.get("additionalProperties") is True and "properties" not in schema)
