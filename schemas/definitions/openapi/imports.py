"""Many operations of one document as tools, each with a stated effect."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from stepline.schemas.definitions.parts import Definition, HttpUrl, LocalPath
from stepline.schemas.definitions.tool import Tool
from stepline.schemas.support import exact_json

from .document import Document, Entry, well_formed

_NAMES_SHOWN = 10


class Import(Definition):
    """Makes one tool for each selected operation of an OpenAPI document. A tool's name is the
    `operationId`, with `_` for characters that a name cannot have.
    """

    file: LocalPath
    """The OpenAPI 3.0 or 3.1 document, in JSON or YAML."""
    server: HttpUrl | None = None
    """The base URL. By default it is the nearest server in the document."""
    strict: bool = False
    """Makes any difference between a reply and the document break the contract. By default a wrong
    field is only withheld.
    """
    tags: list[str] = []
    """Selects only operations with one of these tags. Each of them must then match `reads`,
    `writes` or `skip`.
    """
    reads: list[str] = []
    """The operations that become reads, as names or as patterns such as `list*` or
    `GET /tickets/*`. A pattern can make only a GET a read, so name any other in full.
    """
    writes: list[str] = []
    """The operations that become writes, as names or patterns."""
    skip: list[str] = []
    """The operations to leave out, as names or patterns."""
    prefix: str = Field(default="", pattern=r"^([A-Za-z0-9][A-Za-z0-9_-]{0,31})?$")
    """Text to put before each tool's name."""
    each: dict[str, Any] = Field({}, repr=False)
    """Keys of a tool, such as `auth`, that every imported tool gets."""
    each_write: dict[str, Any] = Field({}, repr=False)
    """Keys of a tool, such as `approval`, that every imported write gets."""
    _tools: dict[str, Tool] = PrivateAttr()

    @property
    def tools(self) -> dict[str, Tool]:
        return self._tools

    @model_validator(mode="after")
    def _generate(self, info: ValidationInfo) -> Self:
        for key in {"effect", "openapi", "http"} & {*self.each, *self.each_write}:
            raise ValueError(f"the import sets '{key}' itself; remove it")
        with well_formed(self.file):
            chosen = list(self._chosen(Document.at(self.file)))
        self._tools, problems = {}, []
        for entry, effect in chosen:
            name = self._name_of(entry)
            if name in self._tools:
                problems.append(f"'{entry.line}' would be a second tool called '{name}'")
            source: dict[str, Any] = {
                "file": self.file,
                "operation": entry.line,
                "server": self.server,
            }
            source["strict"] = self.strict
            keys = self.each | (self.each_write if effect == "write" else {})
            try:
                keys |= {"effect": effect, "openapi": source}
                self._tools[name] = Tool.model_validate(keys, context=info.context)
            except ValidationError as error:
                problems += (
                    ": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")])
                    for e in error.errors()
                )
        if problems:
            found = "; ".join(list(dict.fromkeys(problems))[:_NAMES_SHOWN])
            raise ValueError(f"{found}. To leave an operation out, list it under 'skip'")
        return self

    def _chosen(self, document: Document) -> Iterator[tuple[Entry, str]]:
        if not (self.reads or self.writes):
            raise ValueError("say which operations are 'reads', and which are 'writes'")
        for problem in document.unreadable[:1]:
            raise ValueError(problem)
        entries = document.operations
        known = sorted({str(tag) for entry in entries for tag in entry.body.get("tags") or ()})
        for tag in set(self.tags) - set(known):
            raise ValueError(f"no operation has the tag '{tag}'; the tags are: {', '.join(known)}")
        if self.tags:
            entries = [e for e in entries if set(self.tags) & set(e.body.get("tags") or ())]
        for pattern in (*self.reads, *self.writes, *self.skip):
            if not any(_matches(entry, [pattern]) for entry in entries):
                raise ValueError(
                    f"'{pattern}' matches no operation{' of the tags' * bool(self.tags)}"
                )
        entries = [entry for entry in entries if not _matches(entry, self.skip)]
        effects = [(e, _matches(e, self.reads), _matches(e, self.writes)) for e in entries]
        if both := [entry for entry, reads, writes in effects if reads and writes]:
            raise ValueError(f"both 'reads' and 'writes' match {_some(both)}")
        if self.tags and (neither := [entry for entry, *matched in effects if not any(matched)]):
            raise ValueError(f"list under 'reads', 'writes' or 'skip': {_some(neither)}")
        for entry, reads, writes in effects:
            # A wide pattern must not let a call that changes something pass without a guard.
            if reads and entry.method != "GET" and not {entry.name, entry.line} & set(self.reads):
                raise ValueError(
                    f"a pattern in 'reads' matches {_some([entry])}; name it in full if it only "
                    "reads, and else narrow the pattern"
                )
            if reads or writes:
                yield entry, "read" if reads else "write"

    def _name_of(self, entry: Entry) -> str:
        name = self.prefix + re.sub(r"[^A-Za-z0-9_-]+", "_", entry.name).strip("_-")
        return name if len(name) <= 64 else f"{name[:57]}_{exact_json.digest(name)[:6]}"


def _matches(entry: Entry, patterns: Iterable[str]) -> bool:
    names = (entry.name, entry.line)
    return any(p in names or any(fnmatchcase(name, p) for name in names) for p in patterns)


def _some(entries: list[Entry]) -> str:
    named = ", ".join(f"{entry.name} ({entry.method})" for entry in entries[:_NAMES_SHOWN])
    more = len(entries) - _NAMES_SHOWN
    return f"{named} and {more} more" if more > 0 else named
