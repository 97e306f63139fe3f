"""Lists dead letters, and gives them back to the agent that could not handle them."""

import asyncio
import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection
from typing import Any

from stepline.producers.kafka import archive
from stepline.schemas.errors import Altered, Erased, SteplineError
from stepline.schemas.support import clock, exact_json, scratch
from stepline.schemas.wire import Record
from stepline.schemas.wire.events import stated_subject
from stepline.state.redis.control import Control
from stepline.state.vault.vault import Vault

from . import retrying
from .replays import launching
from .servers import Servers

Letter = dict[str, Any]
# These have no event that could run: a redrive would do nothing.
_WITHOUT_EVENT = ("records_lost", "partition_reset", "unreadable_record", "id_conflict")
_RATE = 50
_NOTE_IF_NEW = "INSERT OR IGNORE INTO seen VALUES (?)"


async def _opened(vault: Vault, record: Record) -> Letter:
    try:
        letter: Letter = exact_json.load_stored(await vault.open_message(record.value or b""))
        label = archive.label_of(record)
    except Altered as error:
        return dict(exact_json.load_stored(record.value or b"")) | {"reason": str(error)}
    if label:
        await vault.seal_of(label)
    elif letter["record"]:
        original = Record.from_json(letter["record"])
        if await vault.covers(stated_subject(original), original):
            raise Erased
    return letter


async def letters_in(servers: Servers, agent_id: str, records: list[Record]) -> list[Letter]:
    """Those of erased subjects are left out."""
    found = []
    for record in records:
        with contextlib.suppress(Erased):
            found.append(_identified(agent_id, record, await _opened(servers.store.vault, record)))
    return found


def _identified(agent_id: str, record: Record, letter: Letter) -> Letter:
    origin = [*letter["position"].values(), (letter["record"] or {}).get("timestamp")]
    own = {
        "id": f"{agent_id}:{record.partition}:{record.offset}",
        "at": clock.to_text(record.timestamp),
        # The same for every delivery of one letter.
        "event": exact_json.digest(letter["task_id"] or origin, letter["generation"])[:24],
    }
    return dict(letter | own)


def can_redrive(cause: str) -> bool:
    return cause not in _WITHOUT_EVENT


def _control(servers: Servers, letter: Letter) -> Control:
    return servers.store.control(letter["id"].partition(":")[0])


async def _is_redriven(servers: Servers, letter: Letter) -> bool:
    if letter["task_id"] is None:
        return await _control(servers, letter).was_redriven(letter["event"])
    stored = await servers.store.read_sealed(letter["task_id"], 0)
    return stored is None or stored.snapshot.generation != letter["generation"]


async def is_open(servers: Servers, letter: Letter) -> bool:
    if await _is_redriven(servers, letter):
        return False
    return await _control(servers, letter).dismissed_by(letter["event"]) is None


async def _open_letters(
    servers: Servers, agent: str | None, cause: str | None
) -> AsyncIterator[Letter]:
    reader = await servers.reader()
    for agent_id, facts in (await servers.agents(agent)).items():
        with scratch.database("seen (event PRIMARY KEY)") as seen:
            async for batch in reader.scan(await reader.bounds([facts["kafka"]["dead_letters"]])):
                letters = await letters_in(servers, agent_id, batch)
                letters = [x for x in letters if cause in (None, x["cause"])]
                letters = [x for x in letters if seen.execute(_NOTE_IF_NEW, (x["event"],)).rowcount]
                states = await asyncio.gather(*(is_open(servers, x) for x in letters))
                for letter, state in zip(letters, states, strict=True):
                    if state:
                        yield letter


async def grouped(
    servers: Servers, agent: str | None, cause: str | None, limit: int
) -> list[Letter]:
    counts: Counter[tuple[str, str]] = Counter()
    newest: defaultdict[tuple[str, str], list[Letter]] = defaultdict(list)
    async for letter in _open_letters(servers, agent, cause):
        group = (letter["agent"], letter["cause"])
        counts[group] += 1
        brief = {n: letter[n] for n in ("id", "at", "reason", "position", "task_id", "event_id")}
        newest[group] = sorted([*newest[group], brief], key=lambda x: x["at"], reverse=True)[:limit]
    return [
        {"agent": name, "cause": why, "count": count, "can_redrive": can_redrive(why)}
        | {"letters": newest[name, why]}
        for (name, why), count in counts.most_common()
    ]


async def one(servers: Servers, letter_id: str) -> Letter:
    if match := re.fullmatch(r"([\w-]+):(\d{1,9}):(\d{1,18})", letter_id):
        for agent_id, facts in (await servers.agents(match[1])).items():
            reader, topic = await servers.reader(), facts["kafka"]["dead_letters"]
            record = await reader.at(topic, int(match[2]), int(match[3]))
            for letter in await letters_in(servers, agent_id, [record] if record else []):
                return letter | {
                    "is_open": await is_open(servers, letter),
                    "is_redriven": await _is_redriven(servers, letter),
                    "can_redrive": can_redrive(letter["cause"]),
                    "dismissed_by": await _control(servers, letter).dismissed_by(letter["event"]),
                }
    raise SteplineError(
        f"There is no dead letter {letter_id!r}. `stepline dead-letters` lists them."
    )


async def _chosen(
    servers: Servers, ids: Collection[str], agent: str | None, cause: str | None
) -> AsyncIterator[Letter]:
    for letter in [await one(servers, letter_id) for letter_id in ids]:
        yield letter
    if not ids:
        async for letter in _open_letters(servers, agent, cause):
            yield letter


async def dismiss(
    servers: Servers, ids: Collection[str], agent: str | None, cause: str | None, by: str
) -> dict[str, int]:
    count = 0
    async for letter in _chosen(servers, ids, agent, cause):
        if letter.get("is_open", True):
            await _control(servers, letter).note_dismissed(letter["event"], by)
            count += 1
    return {"dismissed": count}


async def redrive(
    servers: Servers, ids: Collection[str], agent: str | None, cause: str | None, by: str
) -> dict[str, Any]:
    """A failed task is retried. A bad event goes to a worker, which reads it again."""
    counts = Counter(retried=0, sent_to_workers=0, already_redriven=0, cannot_be_redriven=0)
    items: defaultdict[str, list[bytes]] = defaultdict(list)
    agents = await servers.agents()
    async for letter in _chosen(servers, ids, agent, cause):
        agent_id, partition, offset = letter["id"].split(":")
        outcome = "cannot_be_redriven"
        if letter.get("is_redriven"):
            outcome = "already_redriven"
        elif letter["task_id"]:
            with contextlib.suppress(SteplineError):
                await retrying.retry(servers, letter["task_id"], by, letter["generation"])
                outcome = "retried"
        elif can_redrive(letter["cause"]):
            at = [agents[agent_id]["kafka"]["dead_letters"], int(partition), int(offset)]
            items[agent_id].append(
                exact_json.dumps({"at": at, "letter": letter["event"], "never_ran": True})
            )
            outcome = "sent_to_workers"
        counts[outcome] += 1
    if cause and not counts.total():
        raise SteplineError(f"No open dead letter has the cause '{cause}'.")
    terms = {"mode": "redrive", "rate": _RATE, "send_writes": False}
    replays = [await launching.draft(servers, i, terms, own) for i, own in items.items()]
    for replay_id in replays:
        await launching.start(servers, replay_id, by)
    return dict(counts) | {"replays": replays}
