"""Describes one operation: its arguments, where each goes in the request, and its replies."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from stepline.schemas.support import json_schemas

from . import schemas
from .document import Dangling, Document, Entry, Node
from .schemas import UNUSABLE, Place, Schemas

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
IN_PATH = re.compile(r"\{([^{}]+)\}")
_KEY_HEADER = re.compile(r"idempoten(t|ce|cy)[-_]?(request[-_]?)?(key|token|id)?$", re.IGNORECASE)
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form", "cookie"),
}
# OpenAPI says to ignore the first three as parameters. The HTTP client sets the others.
_OWN_HEADERS = ("accept", "content-type", "authorization", "content-length", "host")


@dataclass(frozen=True)
class Parameter:
    name: str
    location: str
    # One of OpenAPI's styles, or "json".
    style: str
    explode: bool


@dataclass(frozen=True)
class Body:
    media_type: str
    # How the fields of a form are written, where the document says so.
    encoding: Node
    file_fields: frozenset[str]


@dataclass
class Described:
    url: str
    method: str
    description: str
    reply_schemas: Schemas
    #: By the name of its argument.
    parameters: dict[str, Parameter] = field(default_factory=dict)
    body: Body | None = None
    arguments: Node = field(default_factory=dict)
    #: The header in which the server takes an idempotency key, if the document names one.
    key_header: str | None = None
    #: By status and media type. None stands for bytes.
    replies: dict[str, dict[str, Node | None]] = field(default_factory=dict)
    #: What is wrong with the document, and costs only a part of the tool.
    notes: list[str] = field(default_factory=list)

    def content_of(self, status: int) -> dict[str, Node | None]:
        usual = next((content for content in self.replies.values() if content), {})
        return self.replies.get(str(status), self.replies.get("2XX", usual))


def describe(
    document: Document,
    name: str,
    server: str | None,
    fixed: Collection[tuple[str, str]],
    key_place: Place,
) -> Described:
    """`fixed` has the location and name of each parameter that the tool's own keys set."""
    entry = document.operation(name)
    try:
        if entry.method not in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            raise ValueError(f"the method {entry.method} is not supported")
        path = entry.path.partition("#")[0]
        described = Described(
            url=(server or _server(document, entry)).rstrip("/") + path.replace(" ", "%20"),
            method=entry.method,
            description=entry.body.get("summary") or entry.body.get("description") or "",
            reply_schemas=schemas.of(document, requests=False),
        )
        _Request(document, entry, described, key_place).describe(fixed)
        _describe_replies(document, entry, described)
    except ValueError as error:
        raise ValueError(f"operation '{entry.name}': {error}") from None
    return described


def is_json(media_type: str) -> bool:
    return bool(re.match(r"[^;]*[/+]json\s*(;|$)", media_type.lower()))


def _server(document: Document, entry: Entry) -> str:
    servers = entry.body.get("servers") or entry.item.get("servers")
    for server in servers or document.content.get("servers") or ():
        url = server["url"]
        for name, variable in (server.get("variables") or {}).items():
            url = url.replace(f"{{{name}}}", str(variable.get("default", "{}")))
        if url.startswith("http") and "{" not in url:
            return str(url)
    raise ValueError("the document names no fixed server; set 'server'")


class _Request:
    def __init__(
        self, document: Document, entry: Entry, described: Described, key_place: Place
    ) -> None:
        self._document = document
        self._entry = entry
        self._described = described
        self._key_place = key_place
        self._schemas = schemas.of(document, requests=True)
        self._properties: Node = {}
        self._required: set[str] = set()

    def describe(self, fixed: Collection[tuple[str, str]]) -> None:
        if given := self._entry.body.get("requestBody"):
            self._add_body(self._document.follow(given))
        for (location, name), parameter in self._listed().items():
            is_ours = location == "header" and name in _OWN_HEADERS
            if not is_ours and (location, name) not in fixed:
                self._add_parameter(parameter)
        schema = {"properties": self._properties, "required": sorted(self._required)}
        whole = self._schemas.standalone({"type": "object"} | schema)
        self._described.arguments = json_schemas.rewrite(whole, self._noting_gaps)

    def _noting_gaps(self, part: Node) -> Node:
        if gap := part.pop(UNUSABLE, None):
            self._described.notes.append(f"An argument is sent unchecked, because {gap}.")
        if gap := part.pop("x-unchecked", None):
            self._described.notes.append(f"In an argument, {gap}.")
        return part

    def _listed(self) -> dict[tuple[str, str], Node]:
        """An operation's parameter replaces its path's. Documents forget some of a path's."""
        in_path = IN_PATH.findall(self._entry.path.partition("#")[0])
        listed: dict[tuple[str, str], Node] = {
            ("path", name): {"name": name, "in": "path"} for name in in_path
        }
        for owner in (self._entry.item, self._entry.body):
            for given in owner.get("parameters") or ():
                try:
                    parameter = self._document.follow(given)
                except Dangling as error:
                    self._described.notes.append(f"A parameter is left out, because {error}.")
                    continue
                name, location = str(parameter["name"]), parameter["in"]
                if location != "path" or name in in_path:
                    listed[location, name.lower() if location == "header" else name] = parameter
        return listed

    def _add_parameter(self, parameter: Node) -> None:
        name, location = str(parameter["name"]), parameter["in"]
        if location not in _STYLES:
            raise ValueError(f"the parameter '{name}' is in '{location}', which is not supported")
        style, schema = parameter.get("style", _STYLES[location][0]), parameter.get("schema")
        if style not in _STYLES[location]:
            raise ValueError(f"the {location} parameter '{name}' cannot have the style '{style}'")
        explode = parameter.get("explode", style in ("form", "cookie"))
        for media_type, content in (parameter.get("content") or {}).items():
            style, schema = "json" if is_json(media_type) else style, content.get("schema")
        argument = name
        while argument in self._properties:
            argument += f"_{location}"
        about = {"description": str(text)} if (text := parameter.get("description")) else {}
        self._properties[argument] = self._schemas.convert(schema) | about
        in_url = name.replace(" ", "%20") if location == "path" else name
        self._described.parameters[argument] = Parameter(in_url, location, style, explode)
        if location == "header" and _KEY_HEADER.search(name) and not self._described.key_header:
            self._described.key_header = name
        elif parameter.get("required") or location == "path":
            self._required.add(argument)

    def _add_body(self, body: Node) -> None:
        if not (content := body.get("content")):
            return
        media_type = min(content, key=_preference)
        about = content[media_type] or {}
        schema, kind = about.get("schema"), media_type.partition(";")[0].strip().lower()
        parts = list(self._schemas.parts(schema, of_unions=True))
        fields = {k: v for part in parts for k, v in (part.get("properties") or {}).items()}
        is_bytes = any(map(schemas.is_binary, parts))
        if "*" in kind and not is_bytes and (parts or "json" in kind):
            media_type = kind = "application/json"
        if not (is_json(kind) or kind in (FORM, MULTIPART)):
            if fields or any(part.get("type") in ("object", "array") for part in parts):
                raise ValueError(f"a body in {media_type} is not supported")
            schema = {"type": "file"}
        elif not (fields or body.get("required")) and self._entry.method == "GET":
            return  # Stripe's document gives every GET an empty form.
        left_out = {self._key_place[1:]} if self._key_place[:1] == ("body",) else set()
        self._properties["body"] = self._schemas.convert(schema, frozenset(left_out - {()}))
        self._required |= {"body"} if body.get("required") else set()
        files = frozenset(name for name, child in fields.items() if self._holds_files(child))
        written_as = kind if kind in (FORM, MULTIPART) else media_type
        rules = about.get("encoding") if kind in (FORM, MULTIPART) else None
        encoding = {
            name: {key: value for key, value in (rule or {}).items() if value is not None}
            for name, rule in (rules or {}).items()
        }
        for name, rule in encoding.items():
            texts = (rule.get(key, "") for key in ("style", "contentType"))
            if not all(isinstance(text, str) for text in texts):
                raise ValueError(f"the encoding of '{name}' takes text as style and contentType")
        self._described.body = Body(written_as, encoding, files)

    def _holds_files(self, schema: Any) -> bool:
        parts = list(self._schemas.parts(schema, of_unions=True))
        items = (p for part in parts for p in self._schemas.parts(part.get("items")))
        return any(map(schemas.is_binary, (*parts, *items)))


def _preference(media_type: str) -> tuple[bool, ...]:
    kind = media_type.partition(";")[0].strip().lower()
    liked = (kind == "application/json", is_json(kind), kind == FORM, kind == MULTIPART)
    return (*(not is_it for is_it in liked), "xml" in kind)


def _describe_replies(document: Document, entry: Entry, described: Described) -> None:
    given = {status.upper(): reply for status, reply in (entry.body.get("responses") or {}).items()}
    successes = sorted(status for status in given if status.startswith("2"))
    for status in successes or given.keys() & {"DEFAULT"}:
        try:
            content = document.follow(given[status]).get("content") or {}
        except Dangling as error:
            described.replies[status] = {"*/*": {UNUSABLE: str(error)}}
            continue
        described.replies[status] = {
            kind.partition(";")[0].strip().lower(): _reply_schema(described, kind, content[kind])
            for kind in sorted(content, key=_preference)
        }


def _reply_schema(described: Described, media_type: str, about: Node | None) -> Node | None:
    schema = (about or {}).get("schema")
    is_bytes = any(map(schemas.is_binary, described.reply_schemas.parts(schema)))
    is_readable = is_json(media_type) or re.search(r"^text/|^\*/|xml|yaml|json", media_type)
    if (is_bytes and not is_json(media_type)) or not is_readable:
        return None
    return described.reply_schemas.convert(schema)
