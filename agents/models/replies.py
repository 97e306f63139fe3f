"""Reads a provider's HTTP reply as a turn, or says whose fault it is that there is none."""

import re
from typing import Any

from stepline.agents.models.turns import Dialect, Turn
from stepline.schemas import exact_json
from stepline.schemas.errors import StepFailed, Unavailable
from stepline.schemas.secrets import brief
from stepline.tools.faults import Uncertain

_STREAM = re.compile(rb"\s*(data|event|id|):")
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit balance|usage limits|spend.limit|billing|insufficient (bal|cred)"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|prompt is too long|maximum context length|exceed_context_size"
    r"|context window|token limit reached|request_too_large"
)
_BODY_CUT = re.compile(
    r"unexpected end of (json|input)|unterminated string|parse the json body|json decode error"
    r"|missing closing quote|eof while parsing|unexpected eof|body is not valid json"
)
_FILTERED = re.compile(r"content_filter|content_policy")
_STATUS_OF_TYPE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "invalid_request_error": 400,
}
_OUTAGES = {
    401: "it refuses the API key",
    402: "the account is out of credit",
    403: "the API key lacks permission",
    404: "it does not know this model or URL",
    429: "it is limiting the rate",
    503: "it is down",
    529: "it is overloaded",
}


def read_reply(dialect: Dialect, status: int, body: bytes, retry_after: float | None) -> Turn:
    """Raises Unavailable for an outage, StepFailed for this request's fault, else Uncertain."""
    streamed = _STREAM.match(body) is not None
    try:
        documents = _stream_events(body) if streamed else [exact_json.loads(body)]
    except exact_json.JsonError:
        documents = []
    error = next(filter(None, map(_error_in, documents)), None)
    if error or not 200 <= status < 300:
        raise _classify(status, error or {}, retry_after)
    try:
        return dialect.turn(dialect.assemble(documents) if streamed else documents[0])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Uncertain("its reply is incomplete or not in this provider's format") from None


def _stream_events(body: bytes) -> list[Any]:
    lines = (line[5:].strip() for line in body.splitlines() if line.startswith(b"data:"))
    return [exact_json.loads(line) for line in lines if line != b"[DONE]"]


def _error_in(document: Any) -> dict[str, Any] | None:
    match document:
        case (
            {"error": dict(error)}
            | {"choices": [{"error": dict(error)}]}
            | [{"error": dict(error)}]
        ):
            return error
        case {"error": str(message)} | {"object": "error", "message": str(message)} if message:
            return {"message": message}
    return None


def _classify(status: int, error: dict[str, Any], retry_after: float | None) -> Exception:
    if 200 <= status < 300:
        codes = [error.get(name) for name in ("status_code", "code", "type")]
        known = (
            code if isinstance(code, int) else _STATUS_OF_TYPE.get(str(code)) for code in codes
        )
        status = next(filter(None, known), 500)
    message = f"HTTP {status}: {brief(str(error.get('message') or 'no error text'))}"
    clues = " ".join(
        str(error.get(name)) for name in ("code", "type", "message", "details")
    ).lower()

    if "tool_use_failed" in clues:  # The model wrote a bad call; it may do better next time.
        return Uncertain(message)
    if _NO_CREDIT.search(clues) and status < 500:
        return Unavailable(f"{_OUTAGES[402]} ({message})")
    if status in _OUTAGES:
        return Unavailable(f"{_OUTAGES[status]} ({message})", retry_after=retry_after)
    if status == 413 or _OVERFLOW.search(clues):
        return StepFailed(f"The prompt does not fit the model. {message}", cause="context_overflow")
    if _BODY_CUT.search(clues) and "tool" not in clues and status in (400, 422, 500):
        reason = f"The request left as valid JSON, so a gateway has cut it. {message}"
        return StepFailed(reason, cause="truncated_at_gateway")
    if _FILTERED.search(clues):
        return StepFailed(f"The provider filtered the request. {message}", cause="model_refused")
    if status < 400 or status == 405:
        return Unavailable(f"base_url does not name a model server ({message})")
    return Uncertain(message, retry=status >= 500 or status == 408, retry_after=retry_after)
