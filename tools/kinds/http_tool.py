"""A tool that is one HTTP request."""

from collections.abc import Awaitable, Callable
from email.message import Message
from typing import Any

import httpx

from stepline.schemas.definitions import Tool, ToolExecution
from stepline.schemas.definitions.openapi.operations import is_json
from stepline.schemas.errors import BrokenContract, JsonError, StepFailed, Uncertain, Violation
from stepline.schemas.support import exact_json, hosts, secrets
from stepline.schemas.wire import File
from stepline.tools.downstream.transport import Reply, Transport, build_request

from .http_requests import RequestForm
from .invoker import Attempt, Invoker, RawReply, closed_shape

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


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
        self._form = RequestForm(tool)
        self._described = tool.described
        replies = tool.described.replies if tool.described else {}
        # A generated tool reads each reply as its document says, unless the tool names one way.
        self._reads_as = (
            None if tool.described and "reply" not in tool.model_fields_set else tool.reply
        )
        kinds = [kind for content in replies.values() for kind in content]
        accepted = [kind for kind in kinds if is_json(kind)] or kinds or ["application/json"]
        self._accept = "*/*" if tool.reply == "file" else ", ".join(dict.fromkeys(accepted))
        self._key_headers = {"idempotency-key", (tool.idempotency_header or "").lower()}
        self._execution = execution
        self._transport = transport
        self._allowed = allowed
        if isinstance(tool.parameters, dict):
            self.parameters = tool.parameters
        self._shape = closed_shape(self.parameters, *tool.supplied)

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)
        self._form.fill(arguments, {})

    async def invoke(self, attempt: Attempt) -> RawReply:
        placed, execution = self._form.fill(attempt.arguments, attempt.page), self._execution
        url = _permitted(placed.url, attempt.url, self._allowed) if attempt.url else placed.url
        if attempt.url and hosts.origin(url) == self._origin:
            # A link that echoed a credential was journaled with it masked.
            for name in [name for name, text in url.params.multi_items() if secrets.MASK in text]:
                url = url.copy_set_param(name, placed.url.params.get(name, attempt.context.token))

        ours = {name.lower(): text for name, text in attempt.context.headers.items()}
        # A tool that fills an idempotency header itself has the last word on it.
        own_headers = (
            placed.headers
            | ours
            | {name: text for name, text in placed.headers.items() if name in self._key_headers}
        )

        async def send(url: httpx.URL) -> Reply:
            # Another origin gets no credential and no other header of ours.
            is_home = url is placed.url or hosts.origin(url) == self._origin
            headers = {"accept": self._accept} | (own_headers if is_home else {})
            request = build_request(
                self._method, url, headers, placed.body, execution.header_timeout_seconds
            )
            limits = (execution.timeout_seconds, execution.max_reply_bytes)
            if attempt.last_check:
                return await self._transport.send_once(
                    request, attempt.last_check, *limits, may_resend=self._tool.idempotent
                )
            return await self._transport.send(request, *limits)

        if self._method == "GET" and not attempt.last_check:
            reply, url = await following_redirects(send, url, self._allowed)
        else:
            reply = await send(url)
        return RawReply(self._read(reply, url), reply.status, reply.headers, str(url))

    def _read(self, reply: Reply, url: httpx.URL) -> Any:
        kind = self._reads_as or self._documented_kind(reply)
        if kind == "file" and reply.status < 300:
            return file_in(reply, url).model_dump()
        if kind == "text":
            content_type = {"content-type": reply.headers.get("content-type", "")}
            return httpx.Response(200, headers=content_type, content=reply.body).text
        try:
            return exact_json.loads(reply.body) if reply.body else None
        except JsonError:
            if reply.status >= 300:
                return None
            raise BrokenContract(Violation("", "JSON, unless `reply: text`", "not JSON")) from None

    def _documented_kind(self, reply: Reply) -> str:
        content = self._described.content_of(reply.status) if self._described else {}
        sent = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
        if reply.status >= 300:
            return "json"
        kind = sent if sent in content else next(iter(content), sent)
        if content and content[kind] is None and not is_json(sent):
            return "file"
        if is_json(sent) or not reply.body:
            return "json"
        if not content:  # A login page or an error must not pass for an empty success.
            return "json" if "html" in sent or reply.body.lstrip()[:1] == b"{" else "text"
        # Servers mislabel JSON, and send a bare text where their document has a JSON string.
        is_text = (content[kind] or {}).get("type") == "string"
        expects_json = is_json(kind) or ("*" in kind and content[kind])
        return "json" if expects_json and not is_text else "text"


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
