"""How a tool is declared, in YAML or in Python."""

import re
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    Never,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)
from urllib.parse import urlsplit

from jsonpointer import JsonPointer
from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stepline.schemas.errors import DefinitionError
from stepline.schemas.support import Expression, exact_json, hosts, log, secrets, templates

from . import parts
from .access import Auth, Scope
from .contract import Contract
from .keywords import FunctionKeys, ToolKeys
from .openapi.operations import IN_PATH, Described
from .publishing import Destination
from .records import Records
from .signatures import Signature, description_of, name_of
from .sources import McpTarget, Operation, Smtp

_REQUEST_LINE = re.compile(r"(GET|POST|PUT|PATCH|DELETE) +(https?://\S+)")
_CACHE_SECONDS = 30
_KINDS = ("http", "python", "mcp", "smtp", "publish", "delegate", "next_event")
_KEYS_OF_SOME_KINDS = {
    **dict.fromkeys(("auth", "cache", "job", "optional", "timeout_seconds"), _KINDS[:4]),
    "headers": ["http"],
    "query": ["http"],
    "body": ["http"],
    "form": ["http"],
    "reply": ["http", "mcp"],
    "parameters": ["http", "mcp", "publish", "delegate"],
    "contract": ["http", "mcp", "python"],
    "records": ["http", "mcp", "python"],
    "idempotent": ["http", "mcp", "python", "publish"],
    "idempotency_header": ["http", "mcp", "python"],
    "idempotency_parameter": ["http", "mcp", "python"],
}
_KEYS_OF_READS = {"records", "cache", "optional"}
_KEYS_OF_WRITES = {
    *("idempotent", "idempotent_for_seconds", "lookup", "approval"),
    *("business_key", "business_key_seconds", "smtp", "publish"),
}
Template = Annotated[
    Any, AfterValidator(lambda v: secrets.remember_named(exact_json.loads(exact_json.dumps(v))))
]


class Approval(parts.Definition):
    """When a person must confirm a write, and who may."""

    unless: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES)] | None = None
    """If this is true, the write needs no approval. If the rule cannot be evaluated, a person is
    asked.
    """
    group: parts.Name | None = None
    """Only someone who speaks for this group may decide."""
    expires_seconds: parts.Seconds = 14 * parts.DAY
    """A request that nobody decides expires after this long. The model hears that as the call's
    error.
    """


class Lookup(parts.Definition):
    """Asks a read tool whether a write with an unknown result happened. Give `found`,
    `absent_status` or both.
    """

    tool: parts.Name
    """The read tool to ask. The agent need not list it."""
    arguments: dict[
        str, Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "idempotency_key")]
    ] = {}
    """A rule for each of that tool's arguments."""
    found: (
        Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "idempotency_key", "result")] | None
    ) = None
    """True if the answer shows that the write happened."""
    result: (
        Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "idempotency_key", "result")] | None
    ) = None
    """Gives the write's result, which must have the fields of the write's own contract. By default
    it is the answer itself.
    """
    absent_status: int | None = Field(default=None, ge=400, le=499)
    """The HTTP status, such as 404, which means that the write did not happen."""

    @model_validator(mode="after")
    def _can_say_no(self) -> Self:
        if self.found is None and self.absent_status is None:
            raise ValueError("say how to read the answer: set 'found', 'absent_status' or both")
        return self


class JobCheck(parts.Definition):
    """Asks a read tool at intervals whether the job is done. A check that fails is made again at
    the next interval.
    """

    tool: parts.Name
    """The read tool to ask. The agent need not list it."""
    arguments: dict[str, Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "job_id")]] = {}
    """A rule for each of that tool's arguments."""
    url: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "job_id", "result")] | None = None
    """Gives a URL to ask in place of that tool's own, which must be an HTTP tool. Here `result` is
    the reply that started the job.
    """
    done: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES, "job_id", "result")]
    """True if the check's reply shows that the job has ended. That reply is then the job's result.
    """
    every_seconds: parts.Seconds = 60
    """The time between checks."""


class JobCallback(parts.Definition):
    """Lets the job's server report the result to `stepline ingest`, at `POST /jobs/TOOL`. The first
    callback for a job counts, so job IDs must not be reused.
    """

    secret: parts.SigningSecret
    """The base64 secret with which the server signs, as in Standard Webhooks."""
    id: parts.Pointer
    """Where the job's ID is in the callback."""
    contract: Contract
    """What the callback must satisfy. It must list `fields`, and cannot have `rules` or `errors`.
    """

    @model_validator(mode="after")
    def _needs_no_task(self) -> Self:
        contract = self.contract
        if not contract.lists_fields or any(t.rules or t.errors for t in contract.all_terms):
            raise ValueError("a callback's contract takes 'fields', but no 'rules' or 'errors'")
        return self


class Job(parts.Definition):
    """Something slow that a tool starts. The task is parked until the job is done, and the job's
    result takes the place of the tool's. Give `check`, `callback` or both.
    """

    id: Annotated[Expression, parts.rule("arguments", "result")]
    """Gives the job's ID from the reply that started it."""
    deadline_seconds: parts.Seconds = parts.DAY
    """After this long the call is an error, which says that the job may still finish."""
    check: JobCheck | None = None
    """Polls for the job's end."""
    callback: JobCallback | None = None
    """Receives the job's end from its server."""

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        if not (self.check or self.callback):
            raise ValueError("a job needs 'check', 'callback' or both")
        return self


class NextEvent(parts.Definition):
    """A tool with which the model waits for its key's next event. The result is `{"event": ...}`,
    with `null` if none came.
    """

    timeout_seconds: parts.Seconds = parts.DAY
    """How long to wait."""


class Tool(parts.Definition):
    """A tool is something that an agent may call. Its kind is set by exactly one of the keys
    `http`, `openapi`, `python`, `mcp`, `smtp`, `publish`, `delegate` and `next_event`. A tool with
    `openapi` also takes the keys that are for `http`.
    """

    name: parts.Name | None = None
    """The tool's name, if it is given to the app in a list. `@tool` takes it from the function."""
    description: str = ""
    """What the model is told about the tool. By default it is the function's docstring, or what the
    OpenAPI document or the MCP server says.
    """
    effect: Literal["read", "write"]
    """A `read` is safe to repeat, and a `write` is not. Tools with `mcp`, `smtp` or `publish` are
    writes by default. Leave it out with `delegate` and `next_event`.
    """

    http: str | None = None
    """Makes the tool an HTTP request. Give the method and the URL, as in
    `GET https://host/items/{id}`, where `{id}` places an argument.
    """
    openapi: Operation | None = None
    """Makes the tool an operation of an OpenAPI document."""
    python: parts.Function | None = None
    """Makes the tool a Python function, without `@tool`. Its parameters are the tool's, and its
    return type is the contract.
    """
    mcp: McpTarget | None = None
    """Makes the tool one of an MCP server's. No other tool of that server is exposed."""
    smtp: Smtp | None = None
    """Makes the tool send a mail."""
    publish: Destination | None = None
    """Makes the tool write its arguments to a topic of your own."""
    delegate: parts.Name | None = None
    """Makes the tool run the agent of this name as a child task, with the arguments as its event.
    It takes one text, `request`, unless you give it `parameters`. Only for the model loop.
    """
    next_event: NextEvent | None = None
    """Makes the tool wait for the key's next event. Only for the model loop."""

    parameters: parts.ShapeSource | None = None
    """The JSON Schema of the arguments. An argument
    that it does not list is refused, unless it sets `additionalProperties`.
    """
    headers: parts.Headers = Field({}, repr=False)
    """The headers of an HTTP request. `{name}` places an argument, and anything else is a constant.
    """
    query: Annotated[dict[str, Template], AfterValidator(secrets.remember_named)] = Field(
        {}, repr=False
    )
    """The query parameters of an HTTP request, with placeholders as in `headers`. A placeholder for
    an absent argument is left out.
    """
    body: Template = Field(None, repr=False)
    """The JSON body of an HTTP request, with placeholders. One that stands alone keeps its
    argument's type. Without `body` or `form`, the remaining arguments form the query of a GET or
    DELETE, or else the JSON body.
    """
    form: Template = Field(None, repr=False)
    """In place of `body`, the fields of a form, with placeholders. Nested names are written as
    `metadata[by]`.
    """
    reply: Literal["json", "text", "file"] = "json"
    """How an HTTP or MCP reply is read. With `text` it is one string, whose pointer is `""`. With
    `file` it is a file for the model, and needs no contract.
    """
    contract: Contract | None = None
    """What a reply must satisfy, and which fields the model sees. Tools with `http` or `mcp` need
    one. `unchecked` shows the model whatever the server sends.
    """
    records: Records | None = None
    """Declares that a read's reply is a list of records, which may have several pages."""
    optional: bool = False
    """Lets the task go on without a read's reply if that breaks its contract."""

    auth: Auth | None = None
    """The credential that each call carries."""
    scope: Scope = []
    """The OAuth scopes that the tool needs. They must be in the agent's `identity.scope`."""
    bind: dict[str, Annotated[Expression, parts.rule(*parts.TASK_VARIABLES)]] = {}
    """Sets each named argument by a rule. The model is not offered that argument, and an approver
    cannot change it. The rules see values before masking.
    """
    requires: list[parts.Name] = []
    """The tools that must have a result in the task before this one runs. A call waits for those in
    its own turn, and is refused if one has no result.
    """
    instead: str | None = None
    """What the model is advised to do when a call fails, in place of the standard advice."""
    cache: parts.Seconds | None = None
    """For this many seconds, tasks of the same user and tenant share a read's checked result.
    `true` means 30. A task that has written reads afresh.
    """

    downstream: str | None = None
    """The name of the service, for quotas and `Retry-After`. By default it is the URL's host, the
    MCP server or the tool's name.
    """
    timeout_seconds: parts.Seconds | None = None
    """How long one attempt may take. By default it is the app's `timeout_seconds` for a read, and
    its `write_timeout_seconds` for a write.
    """
    header_timeout_seconds: parts.Seconds | None = None
    """How long a call may take to connect. By default it is the app's."""
    max_retries: int | None = Field(default=None, ge=0)
    """How often a failed call is tried again. By default it is the app's."""
    retry_backoff: parts.Backoff | None = None
    """The seconds to wait before each retry. By default they are the app's."""
    max_outage_seconds: parts.Seconds | None = None
    """How long a call waits for a service that is down before it fails. By default it is the app's.
    """

    idempotent: bool = False
    """Your promise that the server applies a write only once for each idempotency key. Stepline
    then sends a write again if its result is unknown. A server that ignores the key would apply it
    twice.
    """
    idempotent_for_seconds: parts.Seconds = parts.DAY
    """How long the server remembers an idempotency key. An older write is not sent again."""
    idempotency_header: parts.HeaderName | None = None
    """The header in which this server reads the idempotency key. It replaces `Idempotency-Key`."""
    idempotency_parameter: str | None = Field(default=None, pattern=r"^([^/]|(/([^~/]|~[01])+)+$)")
    """The argument that Stepline sets to the idempotency key, or a pointer to a field within one,
    such as `/body/idempotency_key`.
    """
    lookup: Lookup | None = None
    """How to find out whether a write with an unknown result happened, before a person is asked."""
    business_key: Annotated[Expression, parts.rule(*parts.CALL_VARIABLES)] | None = None
    """Gives a value, such as an order's number, for which the write is sent only once, whichever
    task or agent asks. Later calls get the first one's result, even if their other arguments
    differ.
    """
    business_key_seconds: parts.Seconds = 30 * parts.DAY
    """How long a value of `business_key` holds."""
    approval: Approval | None = Field(default_factory=Approval)
    """Whether a person must confirm each write before it is sent."""
    job: Job | None = None
    """Says that the call starts something slow, whose end the task then waits for."""

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ToolKeys]) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _from_its_source(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if "mcp" in given or "smtp" in given:
            # A server's own hints are not trusted to say that a call is harmless.
            return {"effect": "write", **given}
        if given.get("publish"):
            # A repeat has the same ID, however late it is sent.
            repeats = {"idempotent": True, "idempotent_for_seconds": parts.MAX_SECONDS}
            return {"effect": "write", **repeats, **given}
        if given.get("delegate") or given.get("next_event") is not None:
            return {"effect": "read", **given}
        if "openapi" in given:
            try:
                operation = Operation.model_validate(given["openapi"], context=info.context)
            except ValidationError:
                return given  # The field reports this, with its line.
            return _generated(operation.model_copy(), given)
        if "python" not in given:
            return given
        function = given["python"]
        if isinstance(function, str):
            function = parts.import_object(function)
        if isinstance(function, Tool):
            raise ValueError(
                "name a plain function here, without @tool; the file gives its options"
            )
        return {
            "description": description_of(function) if callable(function) else "",
            **given,
            "python": function,
        }

    @field_validator("approval", mode="before")
    @classmethod
    def _approval_word(cls, given: Any) -> Any:
        if isinstance(given, dict | Approval):
            return given
        if given not in ("never", "always"):
            raise ValueError("expected never, always, or a block with unless, group or expiry")
        return None if given == "never" else Approval()

    @field_validator("cache", mode="before")
    @classmethod
    def _cache_word(cls, given: Any) -> Any:
        return (_CACHE_SECONDS if given else None) if isinstance(given, bool) else given

    @field_validator("contract", mode="before")
    @classmethod
    def _contract_word(cls, given: Any) -> Any:
        if given != "unchecked" and not isinstance(given, dict | Contract):
            raise ValueError("expected a block with 'fields', or the word unchecked")
        return None if given == "unchecked" else given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError(f"a tool needs one of these: openapi, {', '.join(_KINDS)}")
        if (self.delegate or self.next_event) and self.effect == "write":
            raise ValueError("remove 'effect'; a child's own tools say whether they write")
        for key, owners in _KEYS_OF_SOME_KINDS.items():
            if kinds[0] not in owners:
                self._refuse({key}, f"{' and '.join(owners)} tools")
        if self.effect == "read":
            self._refuse(_KEYS_OF_WRITES, "writes")
        else:
            self._refuse(_KEYS_OF_READS, "reads")
        if isinstance(self.parameters, type):
            raise ValueError("'parameters' takes a JSON Schema")
        if self.smtp and self.auth and not self.auth.basic:
            raise ValueError("a mail server takes 'auth: {basic: ...}'")
        if self.http:
            self._check_request()
        self._check_contract()
        return self

    def _refuse(self, keys: set[str], owners: str) -> None:
        if misplaced := sorted(keys & self.model_fields_set):
            raise ValueError(f"'{misplaced[0]}' applies only to {owners}; remove it")

    def _check_request(self) -> None:
        if not _REQUEST_LINE.fullmatch(self.http or ""):
            raise ValueError("'http' takes a method and a URL, as in: GET https://host/items/{id}")
        method, url = self.request_line
        if re.search("[{}@]", urlsplit(url).netloc):
            raise ValueError("the URL needs a fixed host; put credentials under 'auth'")
        hosts.check_url(url)
        schema = self.parameters if isinstance(self.parameters, dict) else {}
        required = {*schema.get("required", ()), *self.supplied}
        for name in self._in_url - required:
            raise ValueError(f"the URL uses {{{name}}}, so 'parameters' must require it")
        declared = required | set(schema.get("properties", ()))
        for name in self._in_templates - declared:
            raise ValueError(f"the request uses {{{name}}}; add it to 'parameters' or 'bind'")
        if self.body is None and self.form is None:
            return
        if method == "GET" or None not in (self.body, self.form):
            raise ValueError("a request has either 'body' or 'form', and a GET has neither")
        if self.form is not None and not isinstance(self.form, dict) and self.form != "{body}":
            raise ValueError("'form' takes names and values")
        for name in declared - self.placed:
            raise ValueError(f'"{{{name}}}" is used nowhere, so that argument would not be sent')

    def _check_contract(self) -> None:
        contract, records = self.contract, self.records
        needs_fields = bool(self.http or self.mcp) and not self.openapi and self.reply != "file"
        if self.reply == "file" and (records or (contract and contract.lists_fields)):
            raise ValueError("a file has no 'records' and no 'fields'")
        if needs_fields and not (contract.lists_fields if contract else self.is_unchecked):
            raise ValueError(
                "list the reply's fields under 'contract', or write 'contract: unchecked' "
                "to show the model whatever the server sends"
            )
        if contract and contract.may_ask and (records or self.effect == "write"):
            raise ValueError("only a read without 'records' can ask a person about its reply")
        if records and records.next and records.next.style == "link" and not self.http:
            raise ValueError("only an HTTP tool can follow links")
        if records and contract and contract.fields and not contract.versions:
            for name in set(records.key_fields) - contract.fields.keys():
                raise ValueError(f"key_fields names '{name}', which the contract does not list")

    def signature(self, name: str) -> Signature:
        """Of a Python tool."""
        function: Any = self.python
        has_contract = self.is_unchecked or bool(self.contract and self.contract.lists_fields)
        return Signature(name, function, has_contract=has_contract)

    @property
    def is_unchecked(self) -> bool:
        return self.contract is None and "contract" in self.model_fields_set

    @property
    def described(self) -> Described | None:
        return self.openapi.described if self.openapi else None

    @property
    def key_place(self) -> tuple[str, ...]:
        """Where among the arguments the idempotency key goes, if anywhere."""
        return _place_of(self.idempotency_parameter)

    @property
    def supplied(self) -> set[str]:
        """The arguments that Stepline sets itself."""
        return {*self.bind, *(self.key_place if len(self.key_place) == 1 else ())}

    @property
    def _in_url(self) -> set[str]:
        if not self.described:
            return templates.names_in(self.http)
        own = {p.name: a for a, p in self.described.parameters.items() if p.location == "path"}
        return {own.get(name, name) for name in IN_PATH.findall(self.http or "")}

    @property
    def _in_templates(self) -> set[str]:
        return self._in_url | templates.names_in([self.headers, self.query, self.body, self.form])

    @property
    def placed(self) -> set[str]:
        """The arguments that have a stated place in the request."""
        if not (described := self.described):
            return self._in_templates
        has_body = described.body and self.body is None and self.form is None
        return {*self._in_templates, *described.parameters, *(["body"] if has_body else [])}

    @property
    def url(self) -> str | None:
        return self.request_line[1] if self.http else self.smtp.url if self.smtp else None

    @property
    def request_line(self) -> tuple[str, str]:
        method, url = (self.http or "").split()
        return method, url

    @property
    def helpers(self) -> list[str]:
        """The read tools that Stepline itself calls on this tool's behalf."""
        return [use.tool for use in (self.lookup, self.job and self.job.check) if use]


def _place_of(parameter: Any) -> tuple[str, ...]:
    if not isinstance(parameter, str):
        return ()
    return tuple(JsonPointer(parameter).parts) if parameter.startswith("/") else (parameter,)


def _generated(operation: Operation, given: dict[str, Any]) -> dict[str, Any]:
    """The keys of a tool that is an OpenAPI operation. Those that the user gave win."""
    query, headers = (
        v if isinstance(v := given.get(k), dict) else {} for k in ("query", "headers")
    )
    fixed = {*(("query", name) for name in query), *(("header", str(n).lower()) for n in headers)}
    key_place = _place_of(given.get("idempotency_parameter"))
    # A template of the user's may still take its value from the parameter that it replaces.
    used = templates.names_in([query, headers])
    arguments = operation.describe((), key_place).arguments if used else {"properties": {}}
    described = operation.describe(fixed, key_place)
    if kept := used & arguments["properties"].keys() - described.parameters.keys():
        listed = kept | described.arguments["properties"].keys()
        described.arguments = arguments | {
            "properties": {k: v for k, v in arguments["properties"].items() if k in listed},
            "required": [name for name in arguments["required"] if name in listed],
        }
    for note in dict.fromkeys(described.notes):
        log.warning("an OpenAPI document has a gap", operation=operation.operation, gap=note)
    found: dict[str, Any] = {
        "http": f"{described.method} {described.url}",
        "description": described.description,
        "parameters": parts.Checked(described.arguments),
        "contract": {},
        "idempotency_header": described.key_header,
    }
    return found | given | {"openapi": operation}


P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class FunctionTool(Tool, Generic[P, R]):
    """The tool that `@tool` makes. Calling it calls the plain function, outside any task."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(Callable[P, R], self.python)(*args, **kwargs)

    def __class_getitem__(cls, _: Any) -> Any:
        return cls


@overload
def tool(
    *, effect: Literal["read", "write"], **options: Unpack[FunctionKeys]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
@overload
def tool(misplaced: Never, /) -> Never: ...
def tool(*misplaced: Any, effect: Any = None, **options: Any) -> Any:
    """Make a typed function a tool.

    The function's docstring is the description, its parameters are the tool's, and its return type
    is the contract. A parameter of the type `CallContext` is hidden from the model. A sync function
    runs in a thread. `effect` is `"read"` or `"write"`, and the other options are the keys of a
    tool.
    """
    if misplaced or effect is None:
        raise DefinitionError('Declare the effect: @tool(effect="read") or @tool(effect="write").')

    def define(function: Callable[..., Any]) -> Tool:
        keys = {"name": name_of(function), **options, "effect": effect, "python": function}
        return FunctionTool.model_validate(keys)

    return define
