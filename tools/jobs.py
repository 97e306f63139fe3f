"""Waits for a long job that a tool has created, without holding anything."""

import contextlib
from typing import Any

from stepline.schemas import errors
from stepline.schemas.definitions import DAY
from stepline.schemas.definitions.tool import Job, JobCheck
from stepline.schemas.support import brief, exact_json, expressions
from stepline.state.journal import Journal, sharing
from stepline.state.journal.entries import JobCreated
from stepline.state.runs import Wait
from stepline.state.store import Store
from stepline.state.vault.seals import UNSEALED, Seal

from .calls import Call

_CHECK_FAULTS = (
    *(errors.Refused, errors.Unavailable, errors.TryAgain, errors.Uncertain),
    *(errors.BrokenContract, errors.StepFailed, errors.ExpressionError),
)


class Mailbox:
    """Where a job's callback and its tasks meet, whichever comes first.

    Each side writes its half before it reads the other's, so at least one sees both.
    """

    def __init__(self, store: Store, tool: str, job: Job, job_id: Any) -> None:
        self._store = store
        self._name = "job:" + exact_json.digest(tool, str(job_id))[:32]
        self._keep_ms = int((job.deadline_seconds + 30 * DAY) * 1000)

    async def deliver(self, result: Any, seal: Seal = UNSEALED) -> None:
        """Keep the first result, and wake whoever waits for it."""
        with contextlib.suppress(errors.Erased):
            value = exact_json.dumps([result])
            await self._store.swap(self._name, None, value, self._keep_ms, seal=seal)
        for task_id in (await self._store.get(f"{self._name}:tasks") or b"").split():
            await self._store.signal(task_id.decode(), self._name, b"null")

    async def collect(self, journal: Journal) -> list[Any]:
        """The result in a list of one, or an empty list and a signal when it comes."""
        name, task_id = f"{self._name}:tasks", journal.claim.task_id
        await sharing.claim(journal, self._name, self._keep_ms)
        waiting = await self._store.get(name)
        while task_id.encode() not in (waiting or b"").split():
            joined = (waiting or b"") + b" " + task_id.encode()
            waiting = await self._store.swap(name, waiting, joined, self._keep_ms)
        with contextlib.suppress(errors.Erased):  # A task of another subject had the same job.
            return list(exact_json.load_stored(await sharing.get(journal, self._name) or b"[]"))
        return []


async def wait_for(call: Call, job: Job, created: JobCreated) -> Any:
    run, journal = call.run, call.run.journal
    try:
        variables = {"arguments": call.arguments, "result": created.data}
        job_id = expressions.evaluate(job.id, variables)
    except errors.ExpressionError:
        raise errors.BrokenContract(
            errors.Violation("rule `job.id`", "the new job's ID", "an error")
        ) from None

    path = f"{call.path}/deadline{journal.generation}"
    deadline = await run.waiting.deadline(path, job.deadline_seconds)
    if job.callback:
        mailbox = Mailbox(journal.store, call.name, job, job_id)
        for result in await mailbox.collect(journal):
            return result

    reason, wake_at = f"waiting for job {brief(str(job_id))} of {call.name}", deadline
    if job.check:
        try:
            for result in await _check(call, job.check, job_id, created.data):
                return result
        except errors.ReadsWithheld as error:
            raise error.broken_contract() from None
        except _CHECK_FAULTS as error:
            reason += f"; the last check failed: {brief(str(error))}"
        wake_at = min(deadline, journal.now_ms() + int(job.check.every_seconds * 1000))
    if journal.now_ms() >= deadline:
        raise errors.StepFailed(
            f"Job {brief(str(job_id))} was created but did not finish in time. "
            "It may still finish; do not create it again.",
            cause="job_deadline",
        )
    await run.waiting.park(Wait(reason, wake_at))


async def _check(call: Call, check: JobCheck, job_id: Any, created: Any) -> list[Any]:
    variables = call.variables(job_id=job_id, result=created)
    url = str(expressions.evaluate(check.url, variables)) if check.url else None
    # One attempt only: waiting out an outage here would miss the callback and the deadline.
    path, arguments = f"{call.path}/check", expressions.evaluate_all(check.arguments, variables)
    result = await call.read_with(call, path, check.tool, arguments, url=url, retry=False)
    done = expressions.holds(check.done, call.variables(job_id=job_id, result=result))
    return [result] if done else []
