"""Decides which of its earlier reasoning a model is sent back.

Claude signs its thinking together with the instructions, tools and messages before it, and refuses
a request in which those have changed. So each turn is journaled with a digest of what came before.
"""

import dataclasses
import re
from typing import TypeVar

from stepline.schemas.definitions import Model
from stepline.schemas.support import exact_json

from .prompts import JournaledTurn, Prompt, files_in, texts_of

P = TypeVar("P", bound=Prompt)

_REFUSAL = re.compile(
    r"signature|encrypted.content|thinking.{0,40}block|reasoning.{0,20}item|\brs_"
)


def is_refused_in(complaint: str) -> bool:
    return _REFUSAL.search(complaint) is not None


def prefix_of(model: Model, prompt: Prompt) -> str:
    """Empty for a model that does not bind its reasoning."""
    if not (model.is_claude or model.vendor == "bedrock"):
        return ""
    own = [model.options.get(name) for name in ("system", "tools")]
    said = [list(map(texts_of, prompt.messages)), [file.base64 for file in files_in(prompt)]]
    return exact_json.digest(prompt.instructions, list(prompt.tools), own, said)[:16]


def turns_in(prompt: Prompt) -> list[int]:
    return [n for n, message in enumerate(prompt.messages) if isinstance(message, JournaledTurn)]


def turns_to_strip(model: Model, prompt: Prompt) -> int:
    """How many turns, from the first, must go without their reasoning."""
    places = turns_in(prompt)
    last = prompt.messages[places[-1]] if places else None
    if not isinstance(last, JournaledTurn):
        return 0
    before = dataclasses.replace(prompt, messages=prompt.messages[: places[-1]])
    has_changed = last.model != model.name or last.prefix not in ("", prefix_of(model, before))
    return len(places) if has_changed else last.turns_without_reasoning


def as_sent(model: Model, prompt: P, strip: int) -> P:
    messages, stripped = [], set(turns_in(prompt)[:strip])
    for place, message in enumerate(prompt.messages):
        if isinstance(message, JournaledTurn):
            if message.stop == "empty":  # Providers refuse their own empty turns.
                continue
            if place in stripped or message.model != model.name:
                message = dataclasses.replace(message, native=None)
        messages.append(message)
    return dataclasses.replace(prompt, messages=messages)
