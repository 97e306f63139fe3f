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
    command: list[str] | None = Field(default=None, min_length=1)
    env: Annotated[dict[str, str], AfterValidator(secrets.remember_named)] = Field({}, repr=False)
    folder: LocalPath = Field(default=Path(), validate_default=True)
    url: HttpUrl | None = None
    headers: Headers = Field({}, repr=False)

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs either 'command' or 'url'")
        if self.env if self.url else self.headers:
            raise ValueError("'env' goes with 'command', and 'headers' with 'url'")
        return self


class McpTarget(Definition):
    server: Name
    tool: str

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if "/" not in given:
            raise ValueError("expected SERVER/TOOL, where SERVER is one of mcp_servers")
        return dict(zip(("server", "tool"), given.split("/", 1), strict=True))


class Smtp(Definition):
    url: str
    sender: str
    require_tls: bool = True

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
    file: LocalPath
    operation: str
    server: HttpUrl | None = None
    strict: bool = False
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
