"""Bounds on a request's tokens, for any tokenizer and without one."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from stepline.schemas.definitions import Model
from stepline.schemas.support import exact_json

from . import file_sizes, pieces
from .prompts import CheckedPrompt, JournaledTurn, ToolOffer, files_in, texts_of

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
    """No tokenizer spends less than one token on each of the largest pieces."""
    return int(_MARGIN * pieces.largest(text))


def most(text: str) -> int:
    """None spends more than one on each of the smallest. What spells no word splits further."""
    raw = text.encode(errors="replace")
    count = pieces.smallest(raw) + pieces.unspeakable(raw)
    return count + count // 10  # Random text, such as base64, needs the extra tenth.


def most_in(value: Any) -> int:
    return most(exact_json.dumps(value).decode())


def most_for_tools(tools: Sequence[ToolOffer]) -> int:
    return _most_in_offers(exact_json.dumps(list(tools)))


@lru_cache(maxsize=256)
def _most_in_offers(encoded: bytes) -> int:
    return sum(most_in(list(tool.values())) + _PER_TOOL for tool in exact_json.load_stored(encoded))


def _count(text: str) -> tuple[int, int]:
    return fewest(text), most(text) + _PER_MESSAGE


# All tasks of an agent have the same.
_count_instructions = lru_cache(maxsize=64)(_count)


def _measure(prompt: CheckedPrompt, text: str) -> tuple[int, int]:
    if (found := prompt.measured.get(text)) is None:
        found = prompt.measured[text] = _count(text) if text else (0, _PER_MESSAGE)
    return found


def bounds(model: Model, prompt: CheckedPrompt) -> Bounds:
    """For the whole request. Some servers ignore tools, so those count only towards the most."""
    low, high = _count_instructions(prompt.instructions)
    for message in prompt.messages:
        for text in texts_of(message):
            own = _measure(prompt, text)
            low, high = low + own[0], high + own[1]
        # Thinking that is sent back is at most what the model was charged for writing.
        if isinstance(message, JournaledTurn) and message.native:
            high += message.usage.get("output_tokens") or most_in(message.native)
    if prompt.tools:
        high += most_for_tools(prompt.tools)
        high += _FOR_CLAUDES_TOOLS if model.is_claude else _FOR_TOOLS
    return Bounds(low, high + sum(map(file_sizes.most_tokens, files_in(prompt))))


def answer_room(model: Model) -> int:
    window = model.context_tokens or 4 * _LARGEST_ANSWER
    return model.max_output_tokens or min(_LARGEST_ANSWER, window // 4)


def room_left(model: Model, prompt: CheckedPrompt) -> float:
    if model.context_tokens is None:
        return float("inf")
    return model.context_tokens - answer_room(model) - bounds(model, prompt).most


def fewest_to_report(model: Model, prompt: CheckedPrompt, floor: int) -> int:
    """The count below which a server has dropped something. `floor` is the lower bound."""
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
