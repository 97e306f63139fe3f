"""Reads a provider's HTTP reply, whole or streamed, and raises the error that it may hold."""

import re
from typing import Any

import httpx
from httpx_sse import EventSource

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json
from stepline.tools.downstream.transport import Reply

from . import provider_errors
from .prompts import Turn

TOKEN_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
UNREADABLE = "its reply is incomplete or not in this provider's format"
_STREAM = re.compile(rb"\s*(data|event|id|):")
_THINKING = re.compile(r"\s*<(think|thinking|thought)>.*?(?:</\1>|\Z)\s*", re.DOTALL)
_END_OF_THINKING = re.compile(r"(?:(?!<think>).)*?^</think>$\s*", re.DOTALL | re.MULTILINE)


def is_stream(reply: Reply) -> bool:
    return _STREAM.match(reply.body) is not None


def documents_in(reply: Reply, *, has_files: bool = False) -> list[Any]:
    """The reply's JSON, or the events of its stream. Empty if it has neither."""
    try:
        documents = _events(reply.body) if is_stream(reply) else [exact_json.loads(reply.body)]
    except JsonError:
        documents = []
    error = next(filter(None, map(provider_errors.error_in, documents)), None)
    if error is None and 200 <= reply.status < 300:
        return documents
    if error is None:
        whole = documents[0] if documents else reply.body[:200].decode(errors="replace")
        error = whole if isinstance(whole, dict) else {"message": whole}
    raise provider_errors.classify(reply.status, error, reply.headers, has_files=has_files)


def _events(body: bytes) -> list[Any]:
    # Servers leave out the blank line after their last event.
    stream = httpx.Response(
        200, headers={"content-type": "text/event-stream"}, content=body + b"\n\n"
    )
    texts = (event.data for event in EventSource(stream).iter_sse())
    return [exact_json.loads(text) for text in texts if text not in ("", "[DONE]")]


def noting_emptiness(turn: Turn) -> Turn:
    if turn.stop == "finished" and not (turn.calls or turn.text.strip()):
        turn.stop = "empty"
    return turn


def usage(inputs: Any, outputs: Any, cache_reads: Any, cache_writes: Any) -> dict[str, int]:
    """A negative count stands for an unknown one, and must not add to a budget."""
    counts = [max(int(count or 0), 0) for count in (inputs, outputs, cache_reads, cache_writes)]
    if max(counts) >= 2**53:
        raise ValueError("no model counts so many tokens")
    return dict(zip(TOKEN_COUNTS, counts, strict=True))


def without_thinking(text: str, *, may_be_open: bool = False) -> str:
    """Open models think aloud before they answer. Some templates write the opening tag for them."""
    thinking = _THINKING.match(text) or (may_be_open and _END_OF_THINKING.match(text))
    return text[thinking.end() :] if thinking else text
