"""Ends the unfinished tasks of an erased subject, whether or not a worker is running."""

import contextlib
from typing import Any

from stepline.agents.stored_tasks import stored_event
from stepline.consumers.output.outbox import Outbox
from stepline.schemas import settings
from stepline.schemas.errors import Erased, OwnershipLost, UnusableJournal
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Outcome
from stepline.schemas.wire.records import bytes_to_json
from stepline.state.journal import Journal
from stepline.state.journal.entries import EVENT, OUTCOME, Created, Ended, Intent
from stepline.state.redis.store import RedisStore
from stepline.state.store import UNFINISHED, Claim, Ending
from stepline.tools import audit
from stepline.tools.writes.intents import Intents, unknown_writes

Json = dict[str, Any]
_USUAL_WINDOW_SECONDS = 7 * 86_400


async def journal_of(store: RedisStore, task_id: str, token: str = "") -> Journal | None:
    """For as long as Redis has it, and its data key exists."""
    stored = await store.read(task_id, even_erased=True)
    if stored is None or not stored.entries:
        return None
    claim = Claim(task_id, "", token, 0)
    if label := stored.snapshot.subject:
        claim.seal = await store.vault.seal_of(label, even_erased=True)
    journal = Journal(store, claim, stored)
    journal.load(skip_unreadable=True)
    return journal


def writes_in_doubt(journal: Journal) -> list[Json]:
    """With what a person needs to look each one up, and none of its arguments."""
    last = (Intents(journal, path).get(Intent) for path in unknown_writes(journal))
    return [
        {
            "task_id": journal.claim.task_id,
            "step": i.parent,
            "tool": i.tool,
            "idempotency_key": i.key,
        }
        for i in last
        if i
    ]


async def end(store: RedisStore, outbox: Outbox, facts: Json, task_id: str, by: str) -> None:
    """Gives the task its one outcome. Its journal stays, and does not go to Kafka."""
    while await store.holdings.seize(task_id, token := settings.process_name()):
        with contextlib.suppress(OwnershipLost):
            journal, status = await journal_of(store, task_id, token), "cancelled"
            # Without its event, a task cannot be given an outcome.
            with contextlib.suppress(UnusableJournal, Erased):
                if journal:
                    status = await _deliver(outbox, journal, facts["name"], by)
            window_ms = int(facts.get("deduplicate_seconds", _USUAL_WINDOW_SECONDS) * 1000)
            await store.close(
                Claim(task_id, "", token, 0), Ending(status, "", window_ms, window_ms)
            )
            if await store.status(task_id) not in UNFINISHED:
                return


async def _deliver(outbox: Outbox, journal: Journal, agent: str, by: str) -> str:
    event = stored_event(journal.claim.task_id, journal.get(EVENT))
    ended = journal.find(OUTCOME, Ended) or await journal.append(
        _cancellation(journal, event, agent, by)
    )
    if ended.status == "skipped":
        await outbox.skip(event, ended.message.encode())
    else:
        await outbox.audit(event, audit.unpublished(event, journal.history))
        message, generation = ended.message.encode(), journal.generation
        await outbox.outcome_alone(event, journal.claim.seal, message, generation)
    return ended.status


def _cancellation(journal: Journal, event: Event, agent: str, by: str) -> Ended:
    outcome = Outcome.model_validate(
        {
            "task_id": event.task_id,
            "generation": journal.generation,
            "agent": agent,
            "agent_version": journal.all(Created)[0].version,
            "event_id": event.id,
            "key": bytes_to_json(event.record.key),
            "position": event.record.position,
            "trace_id": event.trace_id,
            "user": event.identity.user,
            "tenant": event.identity.tenant,
            "task_type": event.task_type,
            "parent_task_id": event.delegation["parent"] if event.delegation else None,
            "status": "cancelled",
            "cause": "erased",
            "reason": f"{by} erased its subject.",
            "usage": journal.usage,
            "unknown_writes": unknown_writes(journal),
            "finished_at": clock.to_text(clock.now_ms()),
        }
    )
    message = exact_json.dumps(outcome.model_dump()).decode()
    return Ended(path=OUTCOME, status="cancelled", step="", message=message)
