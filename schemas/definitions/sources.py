"""The far ends of tools that are not plain HTTP: MCP servers, mail servers, OpenAPI operations."""

from collections.abc import Collection
from email.utils import parseaddr
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from stepline.schemas.support import hosts, secrets

from .openapi.document import Document, well_formed
from .openapi.operations import Described, describe
from .openapi.schemas import Place
from .parts import Definition, Headers, HttpUrl, LocalPath, Name


class McpServer(Definition):
    """An MCP server. Give either `command` or `url`."""

    command: list[str] | None = Field(default=None, min_length=1)
    """The program and its arguments, for a server that speaks over standard input and output. A
    worker starts it again if it has ended.
    """
    env: Annotated[dict[str, str], AfterValidator(secrets.remember_named)] = Field({}, repr=False)
    """Environment variables for that program."""
    folder: LocalPath = Field(default=Path(), validate_default=True)
    """The folder in which that program runs. By default it is the app's."""
    url: HttpUrl | None = None
    """The URL of a server that speaks streamable HTTP. Its host must be in `allowed_hosts`."""
    headers: Headers = Field({}, repr=False)
    """Headers to send to that URL."""

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs either 'command' or 'url'")
        if self.env if self.url else self.headers:
            raise ValueError("'env' goes with 'command', and 'headers' with 'url'")
        return self


class McpTarget(Definition):
    """One tool of an MCP server. `SERVER/TOOL` is short for both keys."""

    server: Name
    """The server's name in `mcp_servers`."""
    tool: str
    """The tool's name on that server."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if "/" not in given:
            raise ValueError("expected SERVER/TOOL, where SERVER is one of mcp_servers")
        return dict(zip(("server", "tool"), given.split("/", 1), strict=True))


class Smtp(Definition):
    """Sends one plain-text mail. The tool's arguments are `to` (one address), `subject` and `text`,
    and optionally `in_reply_to` and `references`. Its result is `message_id`.
    """

    url: str
    """The mail server, as `smtp://HOST:PORT`, or as `smtps://HOST:PORT` for TLS from the start. The
    login goes in the tool's `auth.basic`.
    """
    sender: str
    """The sender's address, such as `Support <support@example.com>`."""
    require_tls: bool = True
    """Demands STARTTLS of an `smtp://` server."""

    @field_validator("url")
    @classmethod
    def _is_smtp(cls, url: str) -> str:
        if "@" in url:
            raise ValueError("put the login under 'auth: {basic: ...}'")
        return hosts.check_url(url, ("smtp", "smtps"))

    @field_validator("sender")
    @classmethod
    def _is_an_address(cls, sender: str) -> str:
        if "@" not in parseaddr(sender)[1] or not sender.isprintable():
            raise ValueError("expected an address, such as Support <support@example.com>")
        return sender


class Operation(Definition):
    """One operation of an OpenAPI document, which gives the tool its URL, description, arguments
    and the types of its reply. The tool's own keys win over the document.
    """

    file: LocalPath
    """The OpenAPI 3.0 or 3.1 document, in JSON or YAML."""
    operation: str
    """The `operationId`, or the method and path, as in `GET /tickets/{id}`."""
    server: HttpUrl | None = None
    """The base URL. By default it is the nearest server in the document: the operation's, the
    path's or the document's.
    """
    strict: bool = False
    """Makes any difference between a reply and the document break the contract, unless the tool
    lists `contract.fields`. By default a wrong field is only withheld.
    """
    # What the document says, once a tool has looked it up.
    _described: Described | None = None

    def describe(self, fixed: Collection[tuple[str, str]], key_place: Place) -> Described:
        with well_formed(self.file):
            document = Document.at(self.file)
            self._described = describe(document, self.operation, self.server, fixed, key_place)
        return self._described

    @property
    def described(self) -> Described | None:
        return self._described
