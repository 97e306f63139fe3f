"""A tool that is one HTTP request."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from email.message import Message
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from stepline.schemas.definitions import Tool, ToolExecution
from stepline.schemas.errors import BrokenContract, JsonError, StepFailed, Uncertain, Violation
from stepline.schemas.support import exact_json, hosts, secrets, templates
from stepline.schemas.wire import File
from stepline.tools.downstream.transport import Reply, Transport, build_request

from .invoker import Attempt, Invoker, RawReply, closed_shape

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
# A call's URL is built to check its arguments and again to send it, and parsing is slow.
_parse_url = lru_cache(maxsize=512)(httpx.URL)


@dataclass(slots=True)
class _Request:
    url: httpx.URL
    headers: dict[str, str]
    body: bytes | None


class HttpTool(Invoker):
    def __init__(
        self,
        tool: Tool,
        execution: ToolExecution,
        transport: Transport,
        allowed: hosts.AllowedHosts,
    ) -> None:
        self._tool = tool
        self._method, self._url = tool.request_line
        self._origin = hosts.origin(self._url)
        self._placed = tool.placed
        self._execution = execution
        self._transport = transport
        self._allowed = allowed
        if isinstance(tool.parameters, dict):
            self.parameters = tool.parameters
        self._shape = closed_shape(self.parameters, *tool.bind)

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)
        self._place(arguments, {})

    def _place(self, arguments: dict[str, Any], page: dict[str, Any]) -> _Request:
        """Arguments fill the placeholders. The rest form the query or the JSON body."""
        tool = self._tool
        rest = {name: value for name, value in arguments.items() if name not in self._placed} | page
        query, headers, body = templates.fill(tool.query, arguments), {}, None
        if tool.form is not None:
            headers["content-type"] = "application/x-www-form-urlencoded"
            body = urlencode(list(_pairs(templates.fill(tool.form, arguments) or {}))).encode()
        elif tool.body is not None:
            body = exact_json.dumps(templates.fill(tool.body, arguments))
        elif self._method not in ("GET", "DELETE"):
            body, rest = exact_json.dumps(rest), {}
        for name, value in templates.fill(tool.headers, arguments).items():
            headers[name] = templates.as_text(value).strip()
            if not (headers[name].isascii() and headers[name].isprintable()):
                raise ValueError(f"the header {name} takes only printable ASCII")

        url = templates.PLACEHOLDER.sub(lambda name: _in_url(name[1], arguments), self._url)
        try:
            parsed = _parse_url(url)
            # An argument must not override a parameter that the definition fixes.
            for name in (rest.keys() - page.keys()) & {*tool.query, *parsed.params}:
                raise ValueError(f"at /{name}: this parameter is fixed")
            if pairs := urlencode(list(_pairs(query | rest))):
                parsed = _parse_url(url + ("&" if "?" in url else "?") + pairs)
        except httpx.InvalidURL:
            raise ValueError("the arguments are too long for a URL") from None
        return _Request(parsed, headers, body)

    async def invoke(self, attempt: Attempt) -> RawReply:
        placed, execution = self._place(attempt.arguments, attempt.page), self._execution
        url = _permitted(placed.url, attempt.url, self._allowed) if attempt.url else placed.url
        if attempt.url and hosts.origin(url) == self._origin:
            # A link that echoed a credential was journaled with it masked.
            for name in [name for name, text in url.params.multi_items() if secrets.MASK in text]:
                url = url.copy_set_param(name, placed.url.params.get(name, attempt.context.token))

        async def send(url: httpx.URL) -> Reply:
            # Another origin gets no credential and no other header of ours.
            is_home = url is placed.url or hosts.origin(url) == self._origin
            headers = placed.headers | attempt.context.headers if is_home else {}
            accepted = {"accept": "*/*"} if self._tool.reply == "file" else {}
            request = build_request(
                self._method, url, accepted | headers, placed.body, execution.header_timeout_seconds
            )
            limits = (execution.timeout_seconds, execution.max_reply_bytes)
            if attempt.last_check:
                return await self._transport.send_once(request, attempt.last_check, *limits)
            return await self._transport.send(request, *limits)

        if self._method == "GET" and not attempt.last_check:
            reply, url = await following_redirects(send, url, self._allowed)
        else:
            reply = await send(url)
        return RawReply(self._read(reply, url), reply.status, reply.headers, str(url))

    def _read(self, reply: Reply, url: httpx.URL) -> Any:
        if self._tool.reply == "file" and reply.status < 300:
            return file_in(reply, url).model_dump()
        if self._tool.reply == "text":
            content_type = {"content-type": reply.headers.get("content-type", "")}
            return httpx.Response(200, headers=content_type, content=reply.body).text
        try:
            return exact_json.loads(reply.body) if reply.body else None
        except JsonError:
            if reply.status >= 300:
                return None
            raise BrokenContract(Violation("", "JSON, unless `reply: text`", "not JSON")) from None


async def following_redirects(
    send: Callable[[httpx.URL], Awaitable[Reply]], url: httpx.URL, allowed: hosts.AllowedHosts
) -> tuple[Reply, httpx.URL]:
    for _ in range(_MAX_REDIRECTS + 1):
        reply = await send(url)
        if reply.status not in _REDIRECTS or "location" not in reply.headers:
            return reply, url
        url = _permitted(url, reply.headers["location"], allowed)
    raise Uncertain(f"it redirects more than {_MAX_REDIRECTS} times", retry=False, own=True)


def _permitted(base: httpx.URL, link: str, allowed: hosts.AllowedHosts) -> httpx.URL:
    try:
        url = base.join(link)
        is_as_safe = url.scheme in ("https", base.scheme) and not url.userinfo
        if is_as_safe and url in allowed:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    reason = "The reply points to an address that allowed_hosts does not cover."
    raise StepFailed(reason, cause="host_not_allowed")


def file_in(reply: Reply, url: httpx.URL) -> File:
    headers = Message()
    headers["content-disposition"] = reply.headers.get("content-disposition", "")
    name = headers.get_filename() or url.path.rpartition("/")[2]
    return File(data=reply.body, name=name, media_type=reply.headers.get("content-type", ""))


def _in_url(name: str, arguments: dict[str, Any]) -> str:
    value = arguments.get(name)
    # Some servers decode %2F before they resolve a path, so dots between slashes are refused too.
    segments = templates.as_text(value).replace("\\", "/").split("/")
    if value in (None, "") or isinstance(value, dict | list) or {".", ".."} & set(segments):
        raise ValueError(f"at /{name}: this value cannot be part of a URL")
    return quote(templates.as_text(value), safe="")


def _pairs(values: dict[str, Any], parent: str = "") -> Iterator[tuple[str, str]]:
    """A list repeats its name, and an object's fields go in brackets, as in `card[number]`."""
    for key, value in values.items():
        name = f"{parent}[{key}]" if parent else key
        for position, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, dict):
                yield from _pairs(item, f"{name}[{position}]" if isinstance(value, list) else name)
            elif item is not None:
                yield name, templates.as_text(item)
