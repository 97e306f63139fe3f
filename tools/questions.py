"""Asks a person, and parks the task until the answer is there."""

from stepline.schemas.support import clock
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Decision, Request
from stepline.state.journal import Journal
from stepline.state.journal.entries import Asked
from stepline.state.runs import Run, Wait


async def ask(run: Run, question: Asked, expires_at: int | None) -> None:
    """Journal a question, unless it has been asked. The worker announces it."""
    if not run.journal.get(question.path):
        question.id, question.asked_at = question.path, clock.to_text(run.journal.now_ms())
        question.expires_at = clock.to_text(expires_at) if expires_at else None
        await run.record(question)


async def answer(run: Run, path: str, why: str) -> tuple[Asked, Decision | None]:
    """The question as it was asked, and the decision, which is None if it expired."""
    asked = run.journal.find(path, Asked)
    assert asked, "the question has been recorded"
    wait = Wait(why, clock.from_text(asked.expires_at) if asked.expires_at else None, asked)
    return asked, (await run.waiting.receive(path, wait)).decision


def any_open(journal: Journal) -> bool:
    """Whether a question has no answer, and its step has neither ended nor been given up."""
    return any(
        not (journal.get(f"{asked.path}/answer") or journal.get(asked.parent))
        and not journal.is_abandoned(asked.parent)
        for asked in journal.all(Asked)
    )


def full_request(agent: str, event: Event, asked: Asked) -> Request:
    about = {"task_id": event.task_id, "event_id": event.id, "key": event.record.key_text}
    return Request.model_validate(asked.given() | about | {"agent": agent, "event": event.data})
