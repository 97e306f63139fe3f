"""How a tool is declared, in YAML or in Python."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Never, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stepline.schemas.definition_parts import (
    DAY,
    Definition,
    Function,
    Name,
    Pointer,
    Seconds,
    Secret,
    ShapeSource,
    SigningSecret,
    import_object,
    rule,
)
from stepline.schemas.errors import DefinitionError
from stepline.schemas.expressions import Expression

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_REQUEST_LINE = re.compile(r"(GET|POST|PUT|PATCH|DELETE) +(https?://\S+)")
_CALL = ("event", "key", "arguments", "results")


class ContractField(Definition):
    path: Pointer
    optional: bool = False


def _bare_pointer(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Contract(Definition):
    shape: ShapeSource | None = Field(default=None, alias="schema")
    fields: dict[str, Annotated[ContractField, BeforeValidator(_bare_pointer)]]


class NextPage(Definition):
    cursor: Pointer
    parameter: str


class Records(Definition):
    items: Pointer
    id: Pointer
    total: Pointer | None = None
    next: NextPage | None = None


class Approval(Definition):
    unless: Annotated[Expression, rule(*_CALL)] | None = None
    group: Name | None = None
    expires_seconds: Seconds = 14 * DAY


class Lookup(Definition):
    """Asks a read tool whether a write with an unknown result happened."""

    tool: Name
    arguments: dict[str, Annotated[Expression, rule(*_CALL, "idempotency_key")]] = {}
    found: Annotated[Expression, rule(*_CALL, "idempotency_key", "result")] | None = None
    result: Annotated[Expression, rule(*_CALL, "idempotency_key", "result")] | None = None
    absent_status: int | None = Field(default=None, ge=400, le=499)

    @model_validator(mode="after")
    def _can_say_no(self) -> Self:
        if self.found is None and self.absent_status is None:
            raise ValueError("say how to read the answer: set 'found', 'absent_status' or both")
        return self


class JobCheck(Definition):
    tool: Name
    arguments: dict[str, Annotated[Expression, rule(*_CALL, "job_id")]] = {}
    done: Annotated[Expression, rule(*_CALL, "job_id", "result")]
    every_seconds: Seconds = 60


class JobCallback(Definition):
    secret: SigningSecret
    id: Pointer
    contract: Contract


class Job(Definition):
    id: Annotated[Expression, rule("arguments", "result")]
    deadline_seconds: Seconds = DAY
    check: JobCheck | None = None
    callback: JobCallback | None = None

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if not (self.check or self.callback):
            raise ValueError("a job needs 'check', 'callback' or both")
        return self


class Tool(Definition):
    """An HTTP request or a Python function that an agent may call."""

    name: Name | None = None
    description: str = ""
    effect: Literal["read", "write"]
    http: str | None = None
    python: Function | None = None
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Secret] = {}
    parameters: ShapeSource | None = None
    contract: Contract | None = None
    records: Records | None = None
    timeout_seconds: Seconds | None = None
    idempotent: bool = False
    idempotent_for_seconds: Seconds = DAY
    lookup: Lookup | None = None
    business_key: Annotated[Expression, rule(*_CALL)] | None = None
    business_key_seconds: Seconds = 30 * DAY
    approval: Approval | None = Field(default_factory=Approval)
    job: Job | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "python" not in given:
            return given
        function = given["python"]
        if isinstance(function, str):
            function = import_object(function)
        if isinstance(function, Tool):
            raise ValueError(
                "name a plain function here, without @tool; the file gives its options"
            )
        return {"description": inspect.getdoc(function) or "", **given, "python": function}

    @field_validator("approval", mode="before")
    @classmethod
    def _approval_word(cls, given: Any) -> Any:
        if isinstance(given, dict | Approval):
            return given
        if given not in ("never", "always"):
            raise ValueError("expected never, always, or a block with unless, group or expiry")
        return None if given == "never" else Approval()

    @field_validator("contract", mode="before")
    @classmethod
    def _contract_word(cls, given: Any) -> Any:
        if given != "unchecked" and not isinstance(given, dict | Contract):
            raise ValueError("expected a block with 'fields', or the word unchecked")
        return None if given == "unchecked" else given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if (self.http is None) == (self.python is None):
            raise ValueError("a tool needs either 'http' or 'python'")
        if self.http:
            self._check_request()
        else:
            self._refuse({"headers", "parameters", "contract", "records"}, "HTTP tools")
        if self.effect == "read":
            for_writes = {"idempotent", "idempotent_for_seconds", "lookup", "approval"}
            self._refuse(for_writes | {"business_key", "business_key_seconds"}, "writes")
        else:
            self._refuse({"records"}, "reads")
        return self

    def _refuse(self, keys: set[str], owners: str) -> None:
        if misplaced := sorted(keys & self.model_fields_set):
            raise ValueError(f"'{misplaced[0]}' applies only to {owners}; remove it")

    def _check_request(self) -> None:
        if not _REQUEST_LINE.fullmatch(self.http or ""):
            raise ValueError("'http' takes a method and a URL, as in: GET https://host/items/{id}")
        url = urlsplit(self.request_line[1])
        if PLACEHOLDER.search(url.netloc) or "@" in url.netloc or not url.hostname or url.port == 0:
            raise ValueError("the URL needs a fixed host; put credentials under 'headers'")
        if "contract" not in self.model_fields_set:
            raise ValueError(
                "list the reply's fields under 'contract', or write 'contract: unchecked' "
                "to show the model whatever the server sends"
            )
        if isinstance(self.parameters, type):
            raise ValueError("'parameters' takes a JSON Schema")
        required = self.parameters.get("required", []) if isinstance(self.parameters, dict) else []
        for name in PLACEHOLDER.findall(self.request_line[1]):
            if name not in required:
                raise ValueError(f"the URL uses {{{name}}}, so 'parameters' must require it")

    @property
    def request_line(self) -> tuple[str, str]:
        method, url = (self.http or "").split()
        return method, url

    @property
    def helpers(self) -> list[str]:
        """The read tools that Stepline itself calls on this tool's behalf."""
        return [use.tool for use in (self.lookup, self.job and self.job.check) if use]


def tool(
    *misplaced: Never, effect: Literal["read", "write"] | None = None, **options: Any
) -> Callable[[Callable[..., Any]], Tool]:
    """Make a typed function a tool. The options are the keys that a tool has in YAML."""
    if misplaced or effect is None:
        raise DefinitionError('Declare the effect: @tool(effect="read") or @tool(effect="write").')

    def define(function: Callable[..., Any]) -> Tool:
        return Tool(**{"name": function.__name__, **options}, effect=effect, python=function)

    return define
