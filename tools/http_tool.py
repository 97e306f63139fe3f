"""A tool that is one HTTP request."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from stepline.schemas import exact_json
from stepline.schemas.app_definition import ToolExecution
from stepline.schemas.errors import Unavailable
from stepline.schemas.shapes import Shape
from stepline.schemas.tool_definition import PLACEHOLDER, Tool
from stepline.tools import paging
from stepline.tools.contracts import ContractCheck
from stepline.tools.faults import BrokenContract, RefusedByServer, Uncertain, retry_after
from stepline.tools.invoker import CallContext
from stepline.tools.transport import Reply, Transport, build_request

_NO_PARAMETERS = {"type": "object", "properties": {}}
_TURNED_AWAY = {
    401: "it refuses the credentials",
    402: "the account is out of credit",
    429: "it is limiting the rate",
}


class HttpTool:
    def __init__(
        self, tool: Tool, execution: ToolExecution, timeout: float, transport: Transport
    ) -> None:
        self._tool = tool
        self._method, self._url = tool.request_line
        self._headers = {name: value.get_secret_value() for name, value in tool.headers.items()}
        self._connect_seconds = execution.header_timeout_seconds
        self._timeout = timeout
        self._transport = transport
        self._contract = ContractCheck(tool.contract)
        self.result_schema = self._contract.result_schema
        self.parameters = tool.parameters if isinstance(tool.parameters, dict) else _NO_PARAMETERS
        # Every argument is sent, so one that the model made up must not pass by default.
        self._shape = Shape({"unevaluatedProperties": False, **self.parameters})

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)
        self._place(arguments)

    def _place(self, arguments: dict[str, Any]) -> tuple[httpx.URL, bytes | None]:
        """Arguments fill the URL's placeholders. The rest form the query or the JSON body."""
        in_url = set(PLACEHOLDER.findall(self._url))
        for name in in_url:
            if arguments[name] in ("", ".", "..") or isinstance(arguments[name], dict | list):
                raise ValueError(f"at /{name}: this value cannot be part of a URL")
        url = PLACEHOLDER.sub(lambda name: quote(_text(arguments[name[1]]), safe=""), self._url)
        rest = {name: value for name, value in arguments.items() if name not in in_url}
        body = None
        if self._method not in ("GET", "DELETE"):
            body = exact_json.dumps(rest)
        elif query := [
            (name, _text(item))
            for name, value in rest.items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]:
            url += ("&" if "?" in url else "?") + urlencode(query)
        try:
            return httpx.URL(url), body
        except httpx.InvalidURL:
            raise ValueError("the arguments are too long for a URL") from None

    async def invoke(
        self,
        arguments: dict[str, Any],
        context: CallContext,
        last_check: Callable[[], None] | None = None,
    ) -> Any:
        url, body = self._place(arguments)
        headers = self._headers | context.headers
        request = build_request(self._method, url, headers, body, self._connect_seconds)
        if last_check:
            reply = await self._transport.send_once(request, self._timeout, last_check)
        else:
            reply = await self._transport.send(request, self._timeout)
        _check_status(reply)
        try:
            return self.read_reply(exact_json.loads(reply.body) if reply.body else None)
        except exact_json.JsonError as error:
            raise BrokenContract(f"the reply is not JSON: {error}") from None

    def read_reply(self, reply: Any) -> Any:
        if self._tool.records:
            return paging.read_page(self._tool.records, self._contract, reply)
        return self._contract.apply(reply)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else exact_json.dumps(value).decode()


def _check_status(reply: Reply) -> None:
    status = reply.status
    if 200 <= status < 300:
        return
    wait = retry_after(reply.headers.get("retry-after"))
    if status in _TURNED_AWAY:
        raise Unavailable(f"HTTP {status}, {_TURNED_AWAY[status]}", retry_after=wait)
    if 400 <= status < 500 and status != 408:
        raise RefusedByServer(status)
    if status < 400:
        # A server may answer a write that it applied with a redirect.
        raise Uncertain(f"HTTP {status}; redirects are not followed", retry=False)
    raise Uncertain(f"HTTP {status}", outage=status == 503, retry_after=wait)
