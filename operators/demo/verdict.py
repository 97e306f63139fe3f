"""Checks the services' ledger and the outcome topic against what was promised."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from stepline.operators.client import Client
from stepline.schemas.support import clock

from .services import Ledger, Step


@dataclass
class Verdict:
    events: int
    outcomes: dict[str, int]
    events_lost: int
    finished_steps_repeated: int
    writes_applied_twice: int
    writes_applied: int
    writes_resent_with_same_key: int
    calls_in_flight_repeated: int
    workers_killed: int
    tasks_taken_over: int
    approvals: int
    unknown_writes: int
    seconds: float

    @property
    def clean(self) -> bool:
        violations = self.events_lost + self.finished_steps_repeated + self.writes_applied_twice
        return self.workers_killed > 0 and not violations

    def table(self) -> str:
        statuses = "".join(f", {count} {status}" for status, count in self.outcomes.items())
        return f"""
{self.events} events in {self.seconds:.0f} s{statuses}; {self.writes_applied} writes.

  events lost                {self.events_lost}
  finished steps repeated    {self.finished_steps_repeated}
  writes applied twice       {self.writes_applied_twice}

  workers killed             {self.workers_killed}
  tasks taken over           {self.tasks_taken_over}
  calls in flight repeated   {self.calls_in_flight_repeated}  (reads and turns cut off by the kill)
  writes resent, same key    {self.writes_resent_with_same_key}  (the server recognised them)
  approvals                  {self.approvals}
  unknown writes             {self.unknown_writes}  (never resent; a person was asked)"""


async def check(
    client: Client,
    ledger: Ledger,
    event_ids: Collection[str],
    outcomes: Mapping[str, Mapping[str, Any]],
    **counts: Any,
) -> Verdict:
    finished_repeats = in_flight_repeats = 0
    for step, times in ledger.received.items():
        if len(times) > 1:
            finished_at = await _first_finished_at(client, step)
            late = sum(time > finished_at for time in times[1:])
            finished_repeats += late
            in_flight_repeats += 0 if step in ledger.applied else len(times) - 1 - late
    return Verdict(
        events=len(event_ids),
        outcomes=dict(Counter(outcome["status"] for outcome in outcomes.values())),
        events_lost=sum(event_id not in outcomes for event_id in event_ids),
        finished_steps_repeated=finished_repeats,
        writes_applied_twice=sum(count - 1 for count in ledger.applied.values()),
        writes_applied=ledger.applied.total(),
        writes_resent_with_same_key=ledger.resent_with_same_key,
        calls_in_flight_repeated=in_flight_repeats,
        **counts,
    )


async def _first_finished_at(client: Client, step: Step) -> float:
    """When a step's result was first journaled. A request that came later repeated it."""
    first: dict[str, int] = {}
    for entry in (await client.task((await client.find(step.owner))[0]))["journal"]:
        in_round = entry["path"].split("/")[0] == f"turn{step.round}"
        name = entry["value"]["tool"] if entry["kind"] == "tool" else entry["kind"]
        if in_round and name == step.tool:
            first.setdefault(entry["path"], clock.from_text(entry["at"]))
    return max(first.values(), default=float("inf"))
