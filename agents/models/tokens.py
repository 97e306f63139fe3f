"""Notices a prompt that cannot fit, or that a server has cut short in silence."""

import re

from stepline.agents.models.turns import Prompt, Turn

# No tokenizer spends less than one token on a word, or on a few digits or CJK characters.
_PIECE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\W\d_]+")
# Servers that do not count report small made-up numbers, and no real window is this small.
_SMALLEST_WINDOW = 200
_MARGIN = 0.8


def fewest_tokens(prompt: Prompt) -> int:
    texts = [prompt.instructions]
    for message in prompt.messages:
        if isinstance(message, Turn):
            texts += [message.text, *(call["arguments"] for call in message.calls)]
        else:
            texts += [message] if isinstance(message, str) else [result.text for result in message]
    return int(_MARGIN * sum(len(_PIECE.findall(text)) for text in texts))


def was_truncated(fewest: int, reported: int) -> bool:
    return _SMALLEST_WINDOW <= reported < fewest
