"""Turns what an operator asks for into ranges of offsets."""

import contextlib
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from stepline.producers.kafka import Reader, topics
from stepline.producers.kafka.reader import Ranges
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import clock
from stepline.schemas.wire.messages import Status


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Literal["recover", "rerun", "shadow"]
    agent: str | None = None
    start: str | None = Field(default=None, alias="from")
    stop: str | None = Field(default=None, alias="to")
    topic: str | None = None
    partitions: list[int] = []
    key: str | None = None
    status: Status | None = None
    rate: float = Field(default=50, ge=0.01)
    send_writes: bool = False
    rebuild: bool = False
    # For a shadow run. By default, that of the app at hand.
    version: str | None = None


def _time(text: str) -> int:
    with contextlib.suppress(ValueError, KeyError):
        return (
            clock.now_ms()
            - int(text[:-1]) * {"m": 60_000, "h": 3_600_000, "d": 86_400_000}[text[-1:]]
        )
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise SteplineError(
            f"{text!r} is no place in a topic. Give earliest, latest, an offset, a time such as "
            "2026-01-31T09:00, or an age such as 30m, 12h or 7d."
        ) from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


async def _offsets(
    reader: Reader, bounds: Ranges, text: str, *, past_it: bool
) -> dict[object, int]:
    if text in ("earliest", "latest"):
        return {tp: at.start if text == "earliest" else at.stop for tp, at in bounds.items()}
    if text.isdecimal():
        return dict.fromkeys(bounds, int(text) + past_it)
    found = await reader.bounds({tp.topic for tp in bounds}, _time(text) + past_it)
    return {tp: found[tp].start for tp in bounds}


async def ranges(reader: Reader, names: list[str], chosen: Selection) -> tuple[Ranges, list[str]]:
    """The offsets, and a warning for each part that retention may have taken."""
    if chosen.topic and chosen.topic not in names:
        raise SteplineError(
            f"The agent does not read '{chosen.topic}'. It reads: {', '.join(names)}."
        )
    names = [chosen.topic] if chosen.topic else names
    await topics.require(reader.admin, names)
    bounds = await reader.bounds(names)
    for number in set(chosen.partitions) - {tp.partition for tp in bounds}:
        raise SteplineError(f"There is no partition {number} of {', '.join(names)}.")
    bounds = {
        tp: at for tp, at in bounds.items() if tp.partition in (chosen.partitions or [tp.partition])
    }
    start = chosen.start or "latest"
    starts = await _offsets(reader, bounds, start, past_it=False)
    stops = await _offsets(reader, bounds, chosen.stop or "latest", past_it=True)
    warnings = []
    for tp, at in sorted(bounds.items()):
        first = starts[tp] if start.isdecimal() else 0
        if start != "latest" and first < at.start and starts[tp] <= at.start:
            maybe = "" if start.isdecimal() or start == "earliest" else " Some may be in the range."
            warnings.append(
                f"Retention has deleted offsets {first} to {at.start - 1} "
                f"of {tp.topic}:{tp.partition}.{maybe}"
            )
    found = {
        tp: range(max(starts[tp], at.start), min(stops[tp], at.stop)) for tp, at in bounds.items()
    }
    if chosen.start and not any(found.values()):
        warnings.append(
            "The range holds no event. It runs from older to newer; digits are offsets."
        )
    return found, warnings
