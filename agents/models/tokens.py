"""Bounds on a request's tokens, for any tokenizer and without one."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from stepline.schemas.definitions import Model
from stepline.schemas.support import exact_json

from . import file_sizes
from .prompts import CheckedPrompt, JournaledTurn, ToolOffer, files_in, texts_of

# No tokenizer spends less than one token on a word, a run of marks, or a few digits or CJK
# characters.
_LARGEST_PIECE = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\w\s]?_?[^\W\d_\u3040-\u9fff\uac00-\ud7af]+|[^\w\s]+"
)
# None spends more than one on a few letters, a digit, a mark, JSON's joints or a byte.
_SMALLEST_PIECE = re.compile(rb' ?[A-Z]?[a-z]{1,3}|"[,:]"?|[{,]"|"}|[\s\S]')
# Letters that spell no word, as in a code, split further.
_UNSPEAKABLE = re.compile(rb"[b-df-hj-np-tv-xz]{3}|[jqxz]")
_MARGIN = 0.85
_PER_MESSAGE = 10
_PER_TOOL = 15
# Providers explain tools in a prompt of their own.
_FOR_TOOLS, _FOR_CLAUDES_TOOLS = 150, 550
_LARGEST_ANSWER = 4096
# Servers that do not count report small made-up numbers, and no real window is this small.
_SMALLEST_WINDOW = 200


class Bounds(NamedTuple):
    fewest: int
    most: int


def fewest(text: str) -> int:
    return int(_MARGIN * _LARGEST_PIECE.subn("", text)[1])


def most(text: str) -> int:
    raw = text.encode(errors="replace")
    pieces = _SMALLEST_PIECE.subn(b"", raw)[1] + _UNSPEAKABLE.subn(b"", raw)[1]
    return pieces + pieces // 10  # Random text, such as base64, needs the extra tenth.


def most_in(value: Any) -> int:
    return most(exact_json.dumps(value).decode())


def most_for_tools(tools: Sequence[ToolOffer]) -> int:
    return sum(
        _most_in_offer(exact_json.dumps([t.name, t.description, t.parameters])) for t in tools
    )


@lru_cache(maxsize=1024)
def _most_in_offer(encoded: bytes) -> int:
    return most(encoded.decode()) + _PER_TOOL


def _measure(prompt: CheckedPrompt, text: str) -> tuple[int, int]:
    if text not in prompt.measured:
        prompt.measured[text] = (fewest(text), most(text) + _PER_MESSAGE)
    return prompt.measured[text]


def bounds(model: Model, prompt: CheckedPrompt) -> Bounds:
    """For the whole request. Some servers ignore tools, so those count only towards the most."""
    texts = [prompt.instructions, *(text for m in prompt.messages for text in texts_of(m))]
    low, high = map(sum, zip(*(_measure(prompt, text) for text in texts), strict=True))
    if prompt.tools:
        high += most_for_tools(prompt.tools) + (
            _FOR_CLAUDES_TOOLS if model.is_claude else _FOR_TOOLS
        )
    high += sum(map(file_sizes.most_tokens, files_in(prompt)))
    turns = (message for message in prompt.messages if isinstance(message, JournaledTurn))
    # Thinking that is sent back is at most what the model was charged for writing.
    high += sum(
        turn.usage.get("output_tokens") or most_in(turn.native) for turn in turns if turn.native
    )
    return Bounds(low, high)


def answer_room(model: Model) -> int:
    window = model.context_tokens or 4 * _LARGEST_ANSWER
    return model.max_output_tokens or min(_LARGEST_ANSWER, window // 4)


def room_left(model: Model, prompt: CheckedPrompt) -> float:
    if model.context_tokens is None:
        return float("inf")
    return model.context_tokens - answer_room(model) - bounds(model, prompt).most


def fewest_to_report(model: Model, prompt: CheckedPrompt) -> int:
    """The count below which a server has dropped something."""
    floor = bounds(model, prompt).fewest
    turns = [message for message in prompt.messages if isinstance(message, JournaledTurn)]
    # The last turn's own count is in the server's tokenizer, which gives a closer bound. But a
    # server may drop earlier thinking, and one that makes its counts up does not follow growth.
    is_comparable = turns and turns[-1].model == model.name and not any(t.native for t in turns)
    if is_comparable and turns[-1].usage.get("model_calls", 1) == 1:
        growth = sum(_measure(prompt, text)[0] for text in texts_of(prompt.messages[-1]))
        if growth >= _SMALLEST_WINDOW:
            return max(floor, turns[-1].usage.get("input_tokens", 0) + int(_MARGIN * growth))
    return floor


def total(usage: Mapping[str, int]) -> int:
    return usage.get("input_tokens", 0) + usage.get("output_tokens", 0)


def was_truncated(fewest: int, reported: int) -> bool:
    return _SMALLEST_WINDOW <= reported < fewest
