"""Counts of days and of parts of a second, as ISO 8601. `datetime` would drop nanoseconds."""

import contextlib
import re
from datetime import date
from typing import Any

from .scalars import Form

_EPOCH = date(1970, 1, 1).toordinal()
# The calendar repeats after this, which reaches the years that stand for "never" in databases.
_CYCLE_DAYS, _CYCLE_YEARS = 146_097, 400
_DATE = r"(?P<year>[+-]?\d{4,10})-(?P<month>\d\d)-(?P<day>\d\d)"
_TIME = r"(?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:\.(?P<part>\d+))?)?"
_ZONE = r"(?:Z|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>[0-5]\d))"


def _date_text(days: int) -> str:
    cycles, rest = divmod(days, _CYCLE_DAYS)
    day = date.fromordinal(_EPOCH + rest)
    year = day.year + cycles * _CYCLE_YEARS
    return f"{year:{'04' if 0 <= year <= 9999 else '+05'}}-{day.month:02}-{day.day:02}"


def _time_text(count: int, digits: int) -> str:
    seconds, part = divmod(abs(count), 10**digits)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{'-' * (count < 0)}{clock}.{part:0{digits}}"


def _days(found: re.Match[str]) -> int:
    cycles, year = divmod(int(found["year"]) - 2000, _CYCLE_YEARS)
    day = date(2000 + year, int(found["month"]), int(found["day"]))
    return day.toordinal() - _EPOCH + cycles * _CYCLE_DAYS


def _count(found: re.Match[str], digits: int) -> int:
    parts = found.groupdict()
    if "hour" not in parts:
        return _days(found)
    hours = int(found["hour"]) + (24 * _days(found) if "year" in parts else 0)
    minutes = 60 * hours + int(found["minute"])
    if sign := parts.get("sign"):
        minutes -= int(f"{sign}1") * (60 * int(found["zone_hour"]) + int(found["zone_minute"]))
    fraction = int((found["part"] or "").ljust(digits, "0")[:digits])
    return int((60 * minutes + int(found["second"] or 0)) * 10**digits + fraction)


def _form(read: Any, pattern: str, digits: int, example: str, format: str | None) -> Form:
    def write(value: Any) -> int:
        if isinstance(value, str) and (found := re.fullmatch(pattern, value, re.ASCII)):
            with contextlib.suppress(ValueError):
                return _count(found, digits)
        raise ValueError(f"text like {example}")

    described = {"format": format} if format else {"description": f"Like {example}"}
    return Form(read, write, {"type": "string", **described})


def instant(digits: int, *, is_local: bool = False) -> Form:
    zone = "" if is_local else "Z"

    def read(count: int) -> str:
        days, rest = divmod(count, 86_400 * 10**digits)
        return f"{_date_text(days)}T{_time_text(rest, digits)}{zone}"

    pattern = f"{_DATE}[T ]{_TIME}{zone and _ZONE}"
    return _form(read, pattern, digits, f"2026-01-31T09:00:00{zone}", zone and "date-time")


def time_of_day(digits: int) -> Form:
    return _form(lambda count: _time_text(count, digits), _TIME, digits, "09:00:00", None)


def _read_duration(nanoseconds: int) -> str:
    seconds, part = divmod(abs(nanoseconds), 10**9)
    return f"{'-' * (nanoseconds < 0)}PT{seconds}{f'.{part:09}'.rstrip('0').rstrip('.')}S"


def _write_duration(value: Any) -> int:
    pattern = r"(-?)P(?=.*\d)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,9}))?S)?)?"
    if not (isinstance(value, str) and (found := re.fullmatch(pattern, value, re.ASCII))):
        raise ValueError("text like PT1.5S")
    sign, *units, part = found.groups("0")
    seconds = sum(int(n) * size for n, size in zip(units, (86_400, 3600, 60, 1), strict=True))
    return int(f"{sign}{seconds}{part.ljust(9, '0')}")


DATE = _form(_date_text, _DATE, 0, "2026-01-31", "date")
DURATION = Form(_read_duration, _write_duration, {"type": "string", "description": "Like PT1.5S"})

AVRO = {"date": DATE} | {
    f"{kind}-{unit}": form
    for unit, digits in (("millis", 3), ("micros", 6), ("nanos", 9))
    for kind, form in (
        ("time", time_of_day(digits)),
        ("timestamp", instant(digits)),
        ("local-timestamp", instant(digits, is_local=True)),
    )
}
# Kafka Connect's and Debezium's names for the same.
CONNECT = {
    "org.apache.kafka.connect.data.Date": DATE,
    "org.apache.kafka.connect.data.Time": time_of_day(3),
    "org.apache.kafka.connect.data.Timestamp": instant(3),
    "io.debezium.time.Date": DATE,
} | {
    f"io.debezium.time.{unit}{kind}": form
    for unit, digits in (("", 3), ("Micro", 6), ("Nano", 9))
    for kind, form in (("Time", time_of_day(digits)), ("Timestamp", instant(digits, is_local=True)))
}
