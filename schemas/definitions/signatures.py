"""Reads a Python function as a tool: its name, its arguments, and its return type."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Annotated, Any, Generic, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from typing_extensions import TypeVar

from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import Shape, python_values

Resources = TypeVar("Resources", default=Any, covariant=True)

# The instances that a handler has passed to the call under way, each with its JSON, by name.
built_arguments: ContextVar[Mapping[str, tuple[Any, Any]]] = ContextVar(
    "built", default=MappingProxyType({})
)

# Keeps names such as `json` or `copy` clear of BaseModel's own.
_PREFIX = "given_"


@dataclass(frozen=True, slots=True)
class CallContext(Generic[Resources]):
    """What Stepline knows of one call. A Python tool gets it by having a parameter of this type,
    which the model does not see.
    """

    task_id: str
    """The ID of the task that makes the call."""
    tool: str
    """The tool's name."""
    round: int
    """The number of the task's round of calls that this one belongs to."""
    idempotency_key: str
    """A key that stays the same when this call is made again. Send it to a server that can drop
    repeats.
    """
    headers: dict[str, str] = field(repr=False)
    """The headers to pass on to a server, with the trace and the idempotency key."""
    user: str | None = None
    """The user for whom the task acts, if any."""
    tenant: str | None = None
    """The tenant for which the task acts, if any."""
    scope: tuple[str, ...] = ()
    """The tool's OAuth scopes."""
    token: str | None = field(default=None, repr=False)
    """The token that the tool's `auth` gave, if any."""
    resources: Resources = field(default=None, repr=False)  # type: ignore[assignment]
    """The value that the app's `lifespan` gave."""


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
            # Those with limits of their own, such as a list's length.
            self._limited: set[str] = set()
            fields = {
                _PREFIX + p.name: self._field(p, hints)
                for p in parameters
                if p.name not in self.context_names
            }
            self._name, self._fields, self._hints = name, fields, hints
            self._shapes: dict[frozenset[str], Shape] = {}
            self.parameters, self.returns = self._shape(frozenset()).schema, Shape(self.return_type)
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
        stated = FieldInfo.from_annotation(hint)
        alias = stated.validation_alias
        if stated.metadata:
            self._limited.add(key)
        names = [*alias.choices] if isinstance(alias, AliasChoices) else [alias or key]
        if not isinstance(names[0], str) or names[0] in self.sent_as.values():
            raise TypeError(f"the alias of its parameter '{key}' must be a plain name of its own")
        self.sent_as[key] = names[0]
        hint = Annotated[hint, Field(validation_alias=AliasChoices(*names, key) if alias else key)]
        return hint if default is parameter.empty else (hint, default)

    def _shape(self, without: frozenset[str]) -> Shape:
        if without not in self._shapes:
            fields = {
                k: v for k, v in self._fields.items() if k.removeprefix(_PREFIX) not in without
            }
            model = create_model(self._name, __config__=ConfigDict(extra="forbid"), **fields)
            self._shapes[without] = Shape(model)
        return self._shapes[without]

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """By the function's own names. Raises ValueError."""
        rest, built = dict(arguments), {}
        for key, sent in self.sent_as.items():
            # An instance has been validated. If an approver has edited it, it is data again.
            instance, data = built_arguments.get().get(sent, (None, None))
            hint = self._hints[key]
            is_plain = key not in self._limited or not isinstance(instance, list | tuple | dict)
            if (
                instance is not None
                and rest.get(sent) == data
                and is_plain
                and python_values.is_validated(hint, instance)
            ):
                built[key] = deepcopy(instance)
                del rest[sent]
        parsed = self._shape(frozenset(built)).parse(rest)
        return {key.removeprefix(_PREFIX): value for key, value in parsed} | built


def _allows_anything(schema: dict[str, Any]) -> bool:
    if "anyOf" in schema or "items" in schema:
        return any(map(_allows_anything, schema.get("anyOf") or [schema["items"]]))
    return not schema or (schema.get("additionalProperties") is True and "properties" not in schema)
