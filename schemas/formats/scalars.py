"""The JSON form of single values. Writing raises ValueError with what was expected."""

import base64
import contextlib
import math
import struct
import uuid
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from stepline.schemas.support.exact_json import SpelledFloat

NUMBER = {"type": "number"}
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
MOST_DIGITS = 1000
_SINGLE = struct.Struct("f")


class Form(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]
    json_schema: dict[str, Any]


def _as_it_is(kind: type, name: str, expected: str) -> Form:
    def write(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(expected)
        return value

    return Form(write, write, {"type": name})


def integer(bits: int, *, signed: bool = True) -> Form:
    low = -(2 ** (bits - 1)) if signed else 0

    def write(value: Any) -> int:
        is_whole = type(value) is int or (
            isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        )
        if not (is_whole and low <= value < low + 2**bits):
            raise ValueError(f"a whole number from {low} to {low + 2**bits - 1}")
        return int(value)

    return Form(int, write, {"type": "integer"})


def _read_double(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _write_double(value: Any) -> float:
    if isinstance(value, str) and value in _NOT_FINITE:
        return _NOT_FINITE[value]
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and abs(value) <= 2**1024 - 2**971
    ):
        return float(value)
    raise ValueError("a number")


def _single(number: float) -> float:
    try:
        return float(_SINGLE.unpack(_SINGLE.pack(number))[0])
    except OverflowError:
        return math.inf


def _read_float(number: float) -> float | str:
    """The shortest digits that give these 32 bits: 0.1, and not 0.10000000149011612."""
    if not math.isfinite(number):
        return _read_double(number)
    shortened = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next(short for short in shortened if _single(short) == number)


def _write_float(value: Any) -> float:
    number = _write_double(value)
    if math.isfinite(number) and not math.isfinite(_single(number)):
        raise ValueError("a number that 32 bits can hold")
    return number


def _write_bytes(value: Any) -> bytes:
    with contextlib.suppress(ValueError, TypeError):
        return base64.b64decode(value, validate=True)
    raise ValueError("bytes as base64 text")


def _write_uuid(value: Any) -> bytes:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        return uuid.UUID(value).bytes
    raise ValueError("a UUID")


def spelled(number: Decimal) -> int | float:
    """The JSON number with exactly these digits."""
    _, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int) or len(digits) + abs(exponent) > MOST_DIGITS:
        raise ValueError(f"a decimal has more than {MOST_DIGITS} digits")
    return int(number) if exponent >= 0 else SpelledFloat(f"{number:f}")


def read_decimal(unscaled: bytes, scale: int) -> int | float:
    if max(len(unscaled), abs(scale)) > MOST_DIGITS:
        raise ValueError(f"a decimal has more than {MOST_DIGITS} digits")
    return spelled(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"))


def to_decimal(value: Any) -> Decimal:
    """Text counts too, which is how pydantic writes a Decimal."""
    if isinstance(value, int | float | str):
        with contextlib.suppress(InvalidOperation, ValueError):
            spelled(number := Decimal(str(value)))
            return number
    raise ValueError("a decimal number")


def write_decimal(
    value: Any, scale: int | None = None, precision: int = MOST_DIGITS, size: int = 0
) -> tuple[bytes, int]:
    """The unscaled value and its scale. Nothing is rounded."""
    number = to_decimal(value)
    scale = max(-int(number.as_tuple().exponent), 0) if scale is None else scale
    above, below = number.as_integer_ratio()
    unscaled, rest = divmod(above * 10 ** max(scale, 0), below * 10 ** max(-scale, 0))
    if rest or len(str(abs(unscaled))) > precision:
        raise ValueError(f"at most {precision} digits, {scale} of them after the point")
    try:
        return unscaled.to_bytes(size or unscaled.bit_length() // 8 + 1, signed=True), scale
    except OverflowError:
        raise ValueError(f"a number that {size} bytes can hold") from None


NULL = _as_it_is(type(None), "null", "null")
BOOLEAN = _as_it_is(bool, "boolean", "true or false")
TEXT = _as_it_is(str, "string", "text")
DOUBLE = Form(_read_double, _write_double, NUMBER)
FLOAT = Form(_read_float, _write_float, NUMBER)
BYTES = Form(
    lambda raw: base64.b64encode(raw).decode(),
    _write_bytes,
    {"type": "string", "contentEncoding": "base64"},
)
UUID = Form(
    lambda raw: str(uuid.UUID(bytes=raw)), _write_uuid, {"type": "string", "format": "uuid"}
)
