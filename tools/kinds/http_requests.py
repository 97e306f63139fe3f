"""Puts the arguments of an HTTP tool in their places: path, query, headers and body."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from stepline.schemas.definitions import Tool
from stepline.schemas.definitions.openapi.operations import FORM, IN_PATH, Parameter
from stepline.schemas.support import exact_json, templates

from . import bodies, styles

# A call's URL is built to check its arguments and again to send it, and parsing is slow.
_parse_url = lru_cache(maxsize=512)(httpx.URL)
_escape = partial(quote, safe="")


@dataclass(slots=True)
class Request:
    url: httpx.URL
    #: Their names are in lower case.
    headers: dict[str, str]
    body: bytes | None


class RequestForm:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._method, self._url = tool.request_line
        self._placed = tool.placed
        described = tool.described
        self._parameters = described.parameters if described else {}
        self._placeholder = IN_PATH if described else templates.PLACEHOLDER
        self._in_path = {
            p.name: (a, p) for a, p in self._parameters.items() if p.location == "path"
        }
        self._body = described.body if described else None

    def fill(self, arguments: dict[str, Any], page: dict[str, Any]) -> Request:
        """Arguments with no stated place form the query or the JSON body. Raises ValueError."""
        tool = self._tool
        arguments = arguments | {name: v for name, v in page.items() if name in self._parameters}
        rest = {name: v for name, v in (arguments | page).items() if name not in self._placed}
        rest |= {name: value for name, value in page.items() if name not in self._parameters}
        headers, body = self._headers(arguments), None
        if tool.form is not None:
            headers.setdefault("content-type", FORM)
            form = templates.fill(tool.form, arguments) or {}
            body = urlencode(list(styles.bracketed(form))).encode()
        elif tool.body is not None:
            body = exact_json.dumps(templates.fill(tool.body, arguments))
        elif self._body:
            if "body" in arguments:
                content_type, body = bodies.encode(self._body, arguments["body"])
                headers.setdefault("content-type", content_type)
        elif self._method not in ("GET", "DELETE") and (rest or not tool.described):
            body, rest = exact_json.dumps(rest), {}

        url = self._placeholder.sub(lambda name: self._segment(name[1], arguments), self._url)
        try:
            parsed = _parse_url(url)
            if not (rest or tool.query or self._parameters):
                return Request(parsed, headers, body)
            # An argument must not override a parameter that the definition fixes.
            for name in (rest.keys() - page.keys()) & {*tool.query, *parsed.params}:
                raise ValueError(f"at /{name}: this parameter is fixed")
            own = urlencode(list(styles.bracketed(templates.fill(tool.query, arguments) | rest)))
            if query := "&".join(filter(None, [*self._query(arguments, parsed), own])):
                parsed = _parse_url(url + ("&" if "?" in url else "?") + query)
        except httpx.InvalidURL:
            raise ValueError("the arguments are too long for a URL") from None
        return Request(parsed, headers, body)

    def _given(self, location: str, arguments: dict[str, Any]) -> list[tuple[Parameter, Any]]:
        return [
            (parameter, arguments[name])
            for name, parameter in self._parameters.items()
            if parameter.location == location and arguments.get(name) is not None
        ]

    def _query(self, arguments: dict[str, Any], url: httpx.URL) -> list[str]:
        found: list[str] = []
        for parameter, value in self._given("query", arguments):
            pairs = styles.pairs(parameter, value, _escape)
            if isinstance(value, dict):  # Its fields become parameters, which must be new ones.
                taken = {*self._tool.query, *url.params, *self._parameters} - {parameter.name}
                for name in {name for name, _ in pairs} & set(map(_escape, taken)):
                    raise ValueError(f"at /{parameter.name}: '{name}' is another parameter")
            found += map("=".join, pairs)
        return found

    def _headers(self, arguments: dict[str, Any]) -> dict[str, str]:
        given = {p.name: styles.single(p, v, str) for p, v in self._given("header", arguments)}
        cookies = self._given("cookie", arguments)
        if pairs := [pair for p, value in cookies for pair in styles.pairs(p, value, _escape)]:
            given["cookie"] = "; ".join(map("=".join, pairs))
        headers = {}
        for name, value in (given | templates.fill(self._tool.headers, arguments)).items():
            text = headers[name.lower()] = templates.as_text(value).strip()
            if not (text.isascii() and text.isprintable()):
                raise ValueError(f"the header {name} takes only printable ASCII")
        return headers

    def _segment(self, placeholder: str, arguments: dict[str, Any]) -> str:
        name, parameter = self._in_path.get(placeholder, (placeholder, None))
        value = arguments.get(name)
        text = styles.single(parameter, value, str) if parameter else templates.as_text(value)
        # Some servers decode %2F before they resolve a path, so dots between slashes count too.
        climbs = {".", ".."} & set(text.replace("\\", "/").split("/"))
        has_parts = isinstance(value, dict | list) and not parameter
        if value in (None, "", [], {}) or has_parts or climbs:
            raise ValueError(f"at /{name}: this value cannot be part of a URL")
        return styles.single(parameter, value, _escape) if parameter else _escape(text)
