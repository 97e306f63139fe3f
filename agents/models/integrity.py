"""Reads the bytes about to be sent, and stops them unless every message and record is there."""

import base64
import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from stepline.schemas.errors import Dropped, JsonError, name_some
from stepline.schemas.support import exact_json
from stepline.schemas.wire import File

from .prompts import CheckedPrompt, ShownList, outside_parts

_THE_MODELS_OWN = ("assistant", "model", "function_call", "reasoning")
_WORD = re.compile(r"[A-Za-z0-9_]+(?:[-.:/][A-Za-z0-9_]+)*")


def verify(body: bytes, prompt: CheckedPrompt) -> dict[str, int]:
    """How many records of each list the body holds. Raises Dropped."""
    texts = Counter(_outside_texts(body))
    found = lists_in(texts) if prompt.lists else {}
    counts = {shown.name: _count(shown, found.get(shown.name, [])) for shown in prompt.lists}
    for number, message in enumerate(prompt.messages, 1):
        for part in outside_parts(message):
            if part.text and not texts[part.text]:
                raise Dropped(f"message {number} is missing from it or was changed")
            texts[part.text] -= 1
            if part.files and not all(
                any(texts[form] for form in forms_of(file)) for file in part.files
            ):
                raise Dropped(f"a file of message {number} is missing from it or was changed")
    return counts


def forms_of(file: File) -> Iterator[str]:
    yield file.base64
    yield file.data_uri
    yield base64.urlsafe_b64encode(file.data).decode()


def _outside_texts(body: bytes | str) -> list[str]:
    """Every text in the conversation that the model did not write, in any provider's format."""
    request = orjson.loads(body)
    return _texts([request.get(name) for name in ("messages", "input", "contents")], [])


def _texts(nodes: Iterable[Any], found: list[str]) -> list[str]:
    for node in nodes:
        if (kind := type(node)) is str:
            found.append(node)
        elif kind is list:
            _texts(node, found)
        elif kind is dict and node.get("role", node.get("type")) not in _THE_MODELS_OWN:
            _texts(node.values(), found)
    return found


def lists_in(texts: Iterable[str]) -> dict[str, list[Any]]:
    found = {}
    for text in (text for text in texts if text.startswith("{")):
        with contextlib.suppress(JsonError):
            match exact_json.load_stored(text):
                case {"list": str(name), "data": list(records)}:
                    found[name] = records
                case {"records": {"list": str(name), "data": list(records)}}:
                    found[name] = records
    return found


def lists_in_body(body: bytes | str) -> dict[str, list[Any]]:
    return lists_in(_outside_texts(body))


def id_of(record: Any) -> str:
    return str(record.get("record_id", record.get("id"))) if isinstance(record, dict) else ""


def _count(shown: ShownList, records: list[Any]) -> int:
    sent = {id_of(record): record for record in records}
    expected = shown.records
    differences = {
        "missing": [i for i in expected if i not in sent],
        "changed": [i for i in expected if i in sent and sent[i] != expected[i]],
        "added or doubled": list(Counter(map(id_of, records)) - Counter(list(expected))),
    }
    for how, ids in differences.items():
        if ids:
            what = f"{len(ids)} of the {len(expected)} records of {shown.name} are {how}"
            raise Dropped(f"{what}: {name_some(ids)}", list=shown.name, found=len(sent), ids=ids)
    return len(sent)


def cited(ids: Iterable[str], text: str) -> list[str]:
    """The IDs that a text names as whole words."""
    words = set(_WORD.findall(text))
    return [i for i in ids if (i in words if _WORD.fullmatch(i) else i in text)]
