"""Finds out whether a model's endpoint cuts long requests, by bytes or by tokens."""

from typing import Any

from stepline.agents.models import routes
from stepline.agents.models.prompts import Prompt, UserMessage
from stepline.schemas.definitions import Model
from stepline.schemas.errors import StepFailed, Unavailable, Uncertain
from stepline.tools.downstream.transport import Transport

# Each is one token to common tokenizers. Their lengths differ, which tells the two caps apart.
_SHORT_WORD, _LONG_WORD = " the", " information"
_FIRST_WORDS = 250
_ANSWER_TOKENS = 16
_TOLERANCE = 0.9


async def _send(route: routes.Route, word: str, count: int) -> dict[str, Any]:
    prompt = Prompt("", [UserMessage(f"Answer OK.{word * count}")])
    row: dict[str, Any] = {"bytes": 0, "words": count, "reported_tokens": None, "error": None}
    try:
        turn = await route(prompt, lambda body: row.update(bytes=len(body)))
        return row | {"reported_tokens": turn.usage.get("input_tokens")}
    except (StepFailed, Unavailable, Uncertain) as error:
        return row | {"error": str(error)}


async def find_caps(model: Model, transport: Transport, most_tokens: int) -> dict[str, Any]:
    """Doubles the request up to the declared window. `problem` says what went wrong."""
    route = routes.connect(
        model.model_copy(update={"max_output_tokens": _ANSWER_TOKENS}), transport
    )
    largest = min(most_tokens, int((model.context_tokens or most_tokens) * _TOLERANCE))
    rows, words, problem = [], min(_FIRST_WORDS, largest), None
    while True:
        rows.append(row := await _send(route, _SHORT_WORD, words))
        if row["error"]:
            # With no declared window, an honest refusal is no fault: it leads to smaller batches.
            honest = model.context_tokens is None and "does not fit" in row["error"]
            problem = (
                None if honest else f"A request of {row['bytes']} bytes failed: {row['error']}"
            )
        elif not row["reported_tokens"]:
            problem = "The server reports no input tokens, so truncation there would go unseen."
        elif row["reported_tokens"] < words * _TOLERANCE:
            rows.append(other := await _send(route, _LONG_WORD, words))
            problem = _name_the_cap(row["reported_tokens"], other["reported_tokens"] or 0)
        if problem or row["error"] or words >= largest:
            return {"requests": rows, "problem": problem}
        words = min(2 * words, largest)


def _name_the_cap(with_short_words: int, with_long_words: int) -> str:
    if with_long_words < with_short_words * 0.6:
        kilobytes = with_short_words * len(_SHORT_WORD) / 1024
        return f"Text is cut in silence after about {kilobytes:.0f} KB: a gateway caps the body."
    return (
        f"The server reads about {with_short_words} tokens and drops the rest in silence. Raise "
        "its context size, or set context_tokens below that."
    )
