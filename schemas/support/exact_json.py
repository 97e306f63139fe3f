"""JSON that comes back as it went in: no rounded number, and no NaN turned into null."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn, Self
from uuid import UUID

import orjson

from stepline.schemas.errors import JsonError

from . import python_values

MAX_DEPTH = 64

_PLAIN_SCALARS = frozenset({str, int, bool, type(None)})

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class SpelledFloat(float):
    """A float that remembers digits which a double would change, such as those of 1.10."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return self.text


def _read_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise JsonError("a number is too large")
    return number if repr(number) == text else SpelledFloat(text)


def _refuse_constant(name: str) -> NoReturn:
    raise JsonError(f"{name} is not a JSON value")


# orjson would read integers beyond 64 bits as floats, so reading is left to the standard library.
_decoder = json.JSONDecoder(parse_float=_read_float, parse_constant=_refuse_constant)


def loads(source: bytes | str, *, max_depth: int = MAX_DEPTH) -> Any:
    too_deep = f"it nests deeper than {max_depth} levels"
    try:
        text = source if isinstance(source, str) else source.decode().removeprefix("\ufeff")
        value = _decoder.decode(text)
    except UnicodeDecodeError as error:
        raise JsonError(f"byte {error.start} is not UTF-8") from None
    except RecursionError:
        raise JsonError(too_deep) from None
    except ValueError as error:
        raise JsonError(str(error)) from None
    if text.count("[") + text.count("{") > max_depth and _nests_beyond(value, max_depth):
        raise JsonError(too_deep)
    if _ESCAPED_SURROGATE.search(text):
        dumps(value)  # Half a surrogate pair can be read, but could never be journaled.
    return value


def load_stored(source: bytes | str) -> Any:
    """For what we wrote ourselves, around a user's data. orjson writes 254 levels at most."""
    return loads(source, max_depth=256)


def _nests_beyond(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    return any(isinstance(node, dict | list) for node in level)


def with_decimals(value: Any) -> Any:
    """The value with Decimal in place of SpelledFloat, for libraries that refuse subclasses."""
    return _with_decimals(value) if has_spelled_floats(value) else value


def _with_decimals(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_decimals(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_decimals(item) for item in value]
    return Decimal(value.text) if isinstance(value, SpelledFloat) else value


def has_spelled_floats(value: Any) -> bool:
    pending = [value]
    for node in pending:
        if type(node) in _PLAIN_SCALARS:
            continue
        if isinstance(node, SpelledFloat):
            return True
        if isinstance(node, (dict, list)):
            pending += node.values() if isinstance(node, dict) else node
    return False


def dumps(value: Any) -> bytes:
    return _dump_directly(value) or _dump_exactly(value, canonical=False)


def dumps_finite(value: Any) -> bytes:
    """For what was read from JSON, or has been written as JSON before, and so holds no NaN."""
    try:
        return orjson.dumps(value)
    except TypeError:
        return _dump_exactly(value, canonical=False)


def dumps_trusted(value: Any) -> bytes:
    """For what holds no float."""
    try:
        return orjson.dumps(value)
    except TypeError as error:
        raise JsonError(str(error)) from None


def round_trip(value: Any) -> tuple[bytes, Any]:
    """The value's JSON, and the plain copy that reading it gives, on this run as on any other."""
    if _is_plain(value):
        try:
            encoded = orjson.dumps(value)
            return encoded, orjson.loads(encoded)
        except TypeError:
            pass  # Such as an integer beyond 64 bits.
    encoded = _dump_exactly(value, canonical=False)
    return encoded, load_stored(encoded)


def plain(value: Any) -> Any:
    """A user's value as JSON data, within the limit on depth."""
    encoded, copied = round_trip(value)
    return loads(encoded) if encoded.count(b"[") + encoded.count(b"{") > MAX_DEPTH else copied


def copy(data: Any) -> Any:
    """Of JSON data."""
    if type(data) is dict:
        return {k: v if type(v) in _PLAIN_SCALARS else copy(v) for k, v in data.items()}
    return list(map(copy, data)) if type(data) is list else data


def _dump_directly(value: Any) -> bytes | None:
    """None if the value holds anything that orjson would refuse or change."""
    try:
        encoded = orjson.dumps(value)
    except TypeError:
        return None
    # orjson writes NaN and infinity as null.
    return encoded if b"null" not in encoded or _is_plain(value) else None


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is dict or kind is list:
        for item in value.values() if kind is dict else value:
            if type(item) not in _PLAIN_SCALARS and (
                depth > MAX_DEPTH or not _is_plain(item, depth + 1)
            ):
                return False
        return True
    # Outside this range, orjson spells a float otherwise than Python does.
    return kind in _PLAIN_SCALARS or (kind is float and (value == 0 or 1e-4 <= abs(value) < 1e16))


def digest(*values: Any) -> str:
    """A hash that ignores key order and the spelling of numbers. Stored IDs depend on it."""
    try:
        quick = _has_only_text(values) and orjson.dumps(values, option=orjson.OPT_SORT_KEYS)
    except TypeError:
        quick = False
    return hashlib.sha256(quick or _dump_exactly(values, canonical=True)).hexdigest()


def _has_only_text(items: Iterable[Any], depth: int = 0) -> bool:
    for item in items:
        if (kind := type(item)) is not str and item is not None:
            inner = item.values() if kind is dict else item if kind is list else None
            if inner is None or depth > MAX_DEPTH or not _has_only_text(inner, depth + 1):
                return False
    return True


def _dump_exactly(value: Any, *, canonical: bool) -> bytes:
    try:
        return orjson.dumps(
            _exact(value, canonical), option=orjson.OPT_SORT_KEYS if canonical else 0
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise JsonError(str(error)) from None


def _exact(value: Any, canonical: bool) -> Any:
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, dict):
        return {key: _exact(item, canonical) for key, item in python_values.items_of(value)}
    if isinstance(value, list | tuple):
        return [_exact(item, canonical) for item in value]
    if isinstance(value, int | float | Decimal):
        value = value.value if isinstance(value, Enum) else value
        number = Decimal(value if isinstance(value, int) else str(value))
        if not number.is_finite():
            raise JsonError(f"{value} is not a JSON value")
        if canonical:
            return orjson.Fragment(_without_spelling(number))
        return orjson.Fragment(str(value if isinstance(value, float) else number))
    if isinstance(value, date | time | UUID):
        return value
    return _exact(python_values.simplified(value), canonical)


def _without_spelling(number: Decimal) -> str:
    # Decimal.normalize would round to the context's 28 digits.
    sign, digits, exponent = number.as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return "0"
    return f"{'-' * sign}{significant}e{int(exponent) + len(digits) - len(significant)}"
