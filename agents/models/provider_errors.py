"""Says what a provider's error means: an outage, this request's fault, or perhaps either.

Statuses, codes and figures decide. Wording counts only where a provider gives nothing else.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stepline.schemas import errors
from stepline.schemas.support import brief, exact_json
from stepline.schemas.wire.files import UNSUPPORTED
from stepline.tools.downstream.statuses import retry_after

Error = dict[str, Any]
OVERFLOW = "context_overflow"

_NO_CREDIT_CODE = re.compile(
    r"insufficient_quota|billing|credit|spend_limit|usage_limit|exceeded_current_quota"
)
# Anthropic and Google say this with a plain 400.
_NO_CREDIT_TEXT = re.compile(
    r"credit balance is|(reached|exceed\w*) [\w ]*usage limits?|insufficient (balance|credit)"
    r"|enable billing|billing (account|to be enabled)|organization has been disabled"
)
_OVERFLOW_CODE = re.compile(
    r"context_(length|window)_exceeded|exceed_context_size|request_too_large|string_above_max"
)
_OVERFLOW_TEXT = re.compile(
    r"(prompt|input|request|messages?)[\w ]{0,20} too (long|large)"
    r"|context (length|window|size|limit)"
    r"|token limit|(maximum|max)( number of| allowed| prompt| model)? (tokens allowed|length)"
    r"|too many (input )?tokens|reduce the length|input token count"
)
_BODY_CUT = re.compile(
    r"unexpected end of (json|input)|unterminated string|parse the json body|json decode error"
    r"|missing closing quote|eof while parsing|unexpected eof|body is not valid json"
)
_FILTERED_CODE = re.compile(
    r"content_filter|policy(?!_violated)|invalid_prompt|moderation|data_inspection"
)
_ABOUT_A_FILE = re.compile(
    r"image|\bfile|pdf|documents?\b|media.?type|mime|\bvision\b|modal|"
    r"content(\[\])?\.type|content type"
    r"|content must be a string"
)
_TOKEN_FIGURES = re.compile(r"\blimit:? (\d+).{0,40}?\brequested:? ~?(\d+)")
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    **dict.fromkeys(("authentication_error", "invalid_api_key"), 401),
    "permission_error": 403,
    **dict.fromkeys(("not_found_error", "model_not_found"), 404),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    **dict.fromkeys(("overloaded_error", "server_is_overloaded"), 529),
}
# Google reports a bad key as 400, and Amazon its quotas and a bad key as 400 and 403.
_OUTAGE_OF_CODE = {
    "api_key_invalid": 401,
    "unrecognizedclientexception": 401,
    "expiredtokenexception": 401,
    "servicequotaexceededexception": 429,
}
_OUTAGES = {
    401: "it refuses the API key",
    402: "the account is out of credit",
    403: "the API key lacks permission",
    404: "it does not know this model or URL",
    429: "it is limiting the rate",
    498: "it is overloaded",
    503: "it is down",
    529: "it is overloaded",
}


def error_in(document: Any) -> Error | None:
    """An error can also come with status 200, or in the middle of a stream."""
    match document:
        case (
            {"error": dict(error)}
            | {"response": {"error": dict(error)}}
            | {"choices": [{"error": dict(error)}]}
            | [{"error": dict(error)}]
        ):
            return error
        case {"error": str(label)} if label:
            return {"message": label} | dict(document)
        case {"object": "error"} | {"type": "error"}:
            return dict(document)
    return None


def classify(
    status: int, error: Error, headers: Mapping[str, str], *, has_files: bool = False
) -> Exception:
    codes = [str(code).lower() for code in _codes(error, headers) if code]
    stated = f"HTTP {status}" if status >= 300 else "An error inside its reply"
    if 200 <= status < 300:
        known = (int(c) if re.fullmatch(r"[45]\d\d", c) else _STATUS_OF_CODE.get(c) for c in codes)
        status = next(filter(None, known), 400 if "invalid" in str(codes) else 500)
    code, text = " ".join(codes), _text(error)
    message, words = f"{stated}: {brief(text) or 'no error text'}", text.lower()
    status = next((_OUTAGE_OF_CODE[c] for c in codes if c in _OUTAGE_OF_CODE), status)
    complaint = f"{code} {error.get('param') or ''} {words}"

    if "tool_use_failed" in code:  # The model wrote a bad call; it may do better next time.
        return errors.Uncertain(message, own=True)
    if status == 403 and "prompt caching" in words:
        return errors.Unavailable(f"it refuses prompt_caching; turn that off ({message})")
    is_filtered = _FILTERED_CODE.search(code) or (status == 400 and "content filtering" in words)
    if is_filtered or values_named(error, "flagged_input"):
        return errors.StepFailed(
            f"The provider filtered the request. {message}", cause="model_refused"
        )
    if _NO_CREDIT_CODE.search(code) or (status in (400, 403) and _NO_CREDIT_TEXT.search(words)):
        status = 402
    is_refusal = status in (400, 404, 415, 422) or (status == 500 and "support" in words)
    is_refusal &= "model_not_found" not in code
    if status == 400 and str(error.get("param")).startswith("tools"):  # Every task sends these.
        return errors.Rejected(message, complaint)
    if status == 413 or _OVERFLOW_CODE.search(code) or _is_beyond_any_window(status, words):
        return _overflow(message)
    if has_files and is_refusal and _ABOUT_A_FILE.search(complaint):
        return errors.StepFailed(f"The model cannot take a file. {message}", cause=UNSUPPORTED)
    if status in _OUTAGES:
        return _outage(status, message, error, headers)
    if _OVERFLOW_TEXT.search(words):
        return _overflow(message)
    if _BODY_CUT.search(words) and "tool" not in words and status in (400, 422, 500):
        reason = f"The request left as valid JSON, so a gateway has cut it. {message}"
        return errors.StepFailed(reason, cause="truncated_at_gateway")
    if status < 400 or status == 405:
        return errors.Unavailable(f"base_url does not name a model server ({message})")
    if status >= 500 or status in (408, 409, 424, 499):
        return errors.Uncertain(message, retry_after=_wait(error, headers))
    return errors.Rejected(message, complaint)


def _overflow(message: str) -> errors.StepFailed:
    return errors.StepFailed(f"The prompt does not fit the model. {message}", cause=OVERFLOW)


def _is_beyond_any_window(status: int, words: str) -> bool:
    """A request that is larger than the whole rate limit gains nothing by waiting."""
    if status != 429:
        return False
    figures = _TOKEN_FIGURES.search(words)
    is_over = figures is not None and int(figures[2]) > int(figures[1]) > 0 and "token" in words
    return is_over or words.startswith("request too large")


def _outage(
    status: int, message: str, error: Error, headers: Mapping[str, str]
) -> errors.Unavailable:
    reason, wait = f"{_OUTAGES[status]} ({message})", _wait(error, headers)
    if status != 429:
        return (errors.Barred if status in (403, 404) else errors.Unavailable)(
            reason, retry_after=wait
        )
    limited = errors.RateLimited(reason, retry_after=wait)
    quotas = (
        q for group in values_named(error, "violations") if isinstance(group, list) for q in group
    )
    limits = [q.get("quotaValue") for q in quotas if isinstance(q, dict) and "Token" in str(q)]
    limits.append(headers.get("x-ratelimit-limit-tokens"))
    figures = (int(str(limit)) for limit in limits if re.fullmatch(r"\d{1,18}", str(limit)))
    limited.token_limit = min(filter(None, figures), default=None)
    return limited


def _wait(error: Error, headers: Mapping[str, str]) -> float | None:
    delays = (str(delay).removesuffix("s") for delay in values_named(error, "retryDelay"))
    exact = f"{headers['retry-after-ms']}e-3" if "retry-after-ms" in headers else None
    return next(filter(None, map(retry_after, (exact, headers.get("retry-after"), *delays))), None)


def _codes(error: Error, headers: Mapping[str, str]) -> Iterator[Any]:
    yield from (error.get(name) for name in ("status_code", "code", "type", "status"))
    yield from values_named(error.get("details"), "error_code")
    yield from values_named(error.get("details"), "reason")
    yield from values_named(error.get("innererror"), "code")
    yield headers.get("x-amzn-errortype", "").partition(":")[0]


def values_named(node: Any, name: str) -> list[Any]:
    """All that is so named, at any depth."""
    if isinstance(node, dict):
        return ([node[name]] if name in node else []) + values_named(list(node.values()), name)
    return [v for item in node for v in values_named(item, name)] if isinstance(node, list) else []


def _text(error: Error) -> str:
    found = next(filter(None, map(error.get, ("message", "Message", "detail", "msg"))), "")
    text = found if isinstance(found, str) else exact_json.dumps(_without_input(found)).decode()
    # A router wraps what the provider behind it said.
    return " ".join([text, *map(str, values_named(error.get("metadata"), "raw"))]).strip()


def _without_input(node: Any) -> Any:
    """A validation error echoes the request, whose words must not pass for the provider's."""
    if isinstance(node, dict):
        return {key: _without_input(item) for key, item in node.items() if key != "input"}
    return list(map(_without_input, node)) if isinstance(node, list) else node
