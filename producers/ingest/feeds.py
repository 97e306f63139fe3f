"""One connection to a source of server-sent events or WebSocket messages."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import aiohttp
import httpx
from httpx_sse import EventSource

from stepline.schemas.definitions.ingest import Stream
from stepline.schemas.errors import CursorRefused, Disconnected
from stepline.schemas.support import exact_json, templates

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
_MAX_CURSOR_CHARS = 4096
_CURSOR_REFUSED = (410, 416)


class Message(NamedTuple):
    text: str
    name: str = ""
    id: str = ""


async def messages(stream: Stream, cursor: Any) -> AsyncGenerator[Message]:
    """Ends only by raising Disconnected."""
    text = templates.as_text(cursor)
    if len(text) > _MAX_CURSOR_CHARS or not text.isprintable() or text != text.strip():
        raise CursorRefused("it is too long or holds characters that cannot be sent")
    given = {} if cursor is None else {"cursor": cursor}
    query = {k: templates.as_text(v) for k, v in templates.fill(stream.query, given).items()}
    url = httpx.URL(stream.url).copy_merge_params(query)
    subscribe = templates.fill(stream.subscribe, given)
    try:
        source = _socket if stream.is_websocket else _events
        async for message in source(stream, url, subscribe, cursor):
            yield message
    except (TimeoutError, httpx.TimeoutException):
        raise Disconnected(f"nothing came for {stream.idle_seconds:g} s") from None
    except aiohttp.WSServerHandshakeError as error:
        raise _refusal(error.status, cursor) from None
    except (httpx.HTTPError, aiohttp.ClientError, OSError) as error:
        # Their text may quote the URL, and with it a credential.
        raise Disconnected(f"the connection failed ({type(error).__name__})") from None
    raise Disconnected("the source closed the connection")


def _refusal(status: int, cursor: Any) -> Disconnected:
    too_old = cursor is not None and status in _CURSOR_REFUSED
    return (CursorRefused if too_old else Disconnected)(f"the source answers HTTP {status}")


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.since_message = 0

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        async for chunk in self._inner:
            # A comment is a heartbeat, and is not kept.
            self.since_message += 0 if chunk.startswith(b":") and len(chunk) < 256 else len(chunk)
            if self.since_message > MAX_MESSAGE_BYTES:
                raise Disconnected(f"a message has more than {MAX_MESSAGE_BYTES} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._inner.aclose()


async def _events(
    stream: Stream, url: httpx.URL, subscribe: Any, cursor: Any
) -> AsyncGenerator[Message]:
    headers = {"accept": "text/event-stream", "accept-encoding": "identity"} | stream.headers
    request: dict[str, Any] = {
        "method": "GET",
        "url": url,
        "headers": httpx.Headers(headers, "utf-8"),
    }
    if cursor is not None and not stream.sends_cursor:
        request["headers"]["last-event-id"] = templates.as_text(cursor)
    if subscribe is not None:
        request |= {"method": "POST", "content": exact_json.dumps(subscribe)}
        request["headers"]["content-type"] = "application/json"
    async with (
        httpx.AsyncClient(timeout=stream.idle_seconds) as client,
        client.stream(**request) as response,
    ):
        if response.status_code != 200:
            raise _refusal(response.status_code, cursor)
        if "text/event-stream" not in response.headers.get("content-type", ""):
            raise Disconnected("the URL does not serve text/event-stream")
        response.stream = bounded = _Bounded(response.stream)
        response.encoding = "utf-8-sig"
        async for event in EventSource(response).aiter_sse():
            bounded.since_message = 0
            if event.data:
                yield Message(event.data, event.event, event.id)


async def _socket(
    stream: Stream, url: httpx.URL, subscribe: Any, cursor: Any
) -> AsyncGenerator[Message]:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(stream.idle_seconds)) as client:
        # Pings are answered here, so that a pong cannot pass for news from a stalled feed.
        options: dict[str, Any] = {"autoping": False, "max_msg_size": MAX_MESSAGE_BYTES}
        socket = await client.ws_connect(str(url), headers=stream.headers, **options)
        for part in subscribe if isinstance(subscribe, list) else filter(None, [subscribe]):
            await socket.send_str(templates.as_text(part))
        beating = asyncio.create_task(_beat(socket, stream))
        try:
            while True:
                async with asyncio.timeout(stream.idle_seconds):
                    while (frame := await socket.receive()).type == aiohttp.WSMsgType.PONG:
                        pass
                if frame.type == aiohttp.WSMsgType.PING:
                    await socket.pong(frame.data)
                elif frame.type == aiohttp.WSMsgType.TEXT:
                    yield Message(frame.data)
                elif frame.type == aiohttp.WSMsgType.BINARY:
                    yield Message(frame.data.decode(errors="backslashreplace"))
                elif frame.type == aiohttp.WSMsgType.ERROR:
                    raise Disconnected(f"the connection failed ({frame.data})")
                else:
                    return
        finally:
            beating.cancel()
            await asyncio.gather(beating, return_exceptions=True)


async def _beat(socket: Any, stream: Stream) -> None:
    while True:
        await asyncio.sleep(stream.idle_seconds / 3)
        if stream.heartbeat is None:
            await socket.ping()
        else:
            await socket.send_str(templates.as_text(stream.heartbeat))
