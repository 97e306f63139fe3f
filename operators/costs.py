"""Adds up the days' usage by agent, task type, tenant, model and tool."""

import asyncio
import csv
import io
from collections import Counter, defaultdict
from typing import Any

from stepline.agents.spending import COLUMNS
from stepline.schemas.errors import SteplineError
from stepline.schemas.support import clock

from . import prices
from .servers import Servers

Row = dict[str, Any]
DIMENSIONS = ("agent", "task_type", "tenant", "model", "tool")
MEASURES = [name for names in COLUMNS.values() for name in names if name]
MOST_DAYS = 45
_DAY_MS = 86_400_000
_POINTED_OUT = 3


async def _rows(servers: Servers, agent_id: str, facts: Row, day: int) -> list[Row]:
    merged: defaultdict[tuple[str | None, ...], list[Row]] = defaultdict(list)
    for labels, numbers in await servers.store.indexes(agent_id).costs(day):
        merged[tuple(labels)].append(dict(zip(COLUMNS[str(labels[2])], numbers, strict=False)))
    rows = []
    for (task_type, tenant, kind, name), parts in merged.items():
        row: Row = _sum(parts) | {"day": day, "agent": facts["name"], "task_type": task_type}
        row |= {"tenant": tenant, str(kind): name}
        if kind == "model" and name:
            row["cost"] = prices.of(name, facts["models"].get(name), row)
            row["cost_of_priced"] = row["cost"] or 0
        rows.append(row)
    return rows


def _sum(rows: list[Row]) -> Row:
    found: Row = {name: sum(row.get(name, 0) for row in rows) for name in MEASURES}
    found["largest_result_bytes"] = max((r.get("largest_result_bytes", 0) for r in rows), default=0)
    found["cost_of_priced"] = sum(row.get("cost_of_priced", 0) for row in rows)
    return found | {"cost": prices.total([row.get("cost", 0) for row in rows])}


def _by(dimension: str, now: list[Row], before: list[Row]) -> list[Row]:
    groups: defaultdict[str | None, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, rows in enumerate((now, before)):
        for row in (row for row in rows if dimension in row):
            groups[row[dimension]][side].append(row)
    found = [{"name": name} | _sum(a) | {"before": _sum(b)} for name, (a, b) in groups.items()]
    return sorted(
        found, key=lambda r: (-r["cost_of_priced"], -r["input_tokens"], -r["result_bytes"])
    )


async def report(servers: Servers, days: int, agent: str | None) -> Row:
    if not 1 <= days <= MOST_DAYS:
        raise SteplineError(f"A report covers 1 to {MOST_DAYS} days.")
    today = clock.now_ms() // _DAY_MS
    span = range(today - 2 * days + 1, today + 1)
    agents = (await servers.agents(agent)).items()
    found = await asyncio.gather(*(_rows(servers, *a, day) for a in agents for day in span))
    rows = [row for part in found for row in part]
    now, before = ([r for r in rows if r["day"] in half] for half in (span[days:], span[:days]))
    by = {dimension: _by(dimension, now, before) for dimension in DIMENSIONS}
    types = [r for r in by["task_type"] if r["tasks"] and r["name"]]
    per_task = {r["name"]: (r["input_tokens"] + r["output_tokens"]) // r["tasks"] for r in types}
    wordiest = (+Counter(per_task)).most_common(_POINTED_OUT)
    largest = +Counter({row["name"]: row["largest_result_bytes"] for row in by["tool"]})
    return {
        "from": _date(span[days]),
        "to": _date(today),
        "total": _sum(now) | {"before": _sum(before)},
        "days": [{"day": _date(d)} | _sum([r for r in rows if r["day"] == d]) for d in span],
        "by": by,
        "agents_by_model": [
            {"agent": agent["name"], "model": row["name"]} | row
            for agent in by["agent"]
            for row in _by(
                "model",
                *([r for r in half if r["agent"] == agent["name"]] for half in (now, before)),
            )
            if row["name"]
        ],
        "wordiest": [{"task_type": n, "tokens_per_task": v} for n, v in wordiest],
        "largest_results": [{"tool": n, "bytes": v} for n, v in largest.most_common(_POINTED_OUT)],
    }


def _date(day: int) -> str:
    return clock.to_text(day * _DAY_MS)[:10]


def as_csv(found: Row) -> str:
    output, measures = io.StringIO(), [*MEASURES, "cost"]
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["by", "name", *measures, *(f"{name}_before" for name in measures)])
    for dimension, rows in found["by"].items():
        for row in rows:
            numbers = [side[name] for side in (row, row["before"]) for name in measures]
            cells = ["unknown" if number is None else round(number, 6) for number in numbers]
            writer.writerow([dimension, _as_text(row["name"] or ""), *cells])
    return output.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
