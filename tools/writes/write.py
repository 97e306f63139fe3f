"""Sends a write at most once, unless its server is known to recognise a repeat."""

import time
from typing import Any

from stepline.schemas import errors
from stepline.schemas.support import brief
from stepline.state.journal.entries import STALE, Absent, Doubt, Intent, Result, Unsent
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.downstream import attempts
from stepline.tools.policy import gates

from . import approvals, business_keys, doubts
from .business_keys import BusinessKey
from .intents import Intents

_GIVEN_UP = "The handler gave the call up; it was not sent."
_STILL_IN_PROGRESS = 409


class _CannotResend(Exception):
    pass


class Write:
    def __init__(self, call: Call, tool: ReadyTool) -> None:
        self._call = call
        self._tool = tool
        self._definition = tool.definition
        self._intents = Intents(call.run.journal, call.path)
        self._business_key: BusinessKey | None = None
        self._proposed = call.arguments

    async def perform(self) -> Result:
        """The write's result. StepFailed and Refused mean that it certainly did not happen."""
        call = self._call
        self._refuse_if_abandoned()
        if not self._intents.count:
            self._tool.check(call.arguments)
            # Nobody is asked to approve what has been done, but a decision that was made counts.
            key = self._derive_key()
            if key and not approvals.is_decided(call) and (earlier := await key.earlier_result()):
                return earlier
            await self._refuse_if_stale()
            call.arguments = await approvals.approved_arguments(call, self._tool)
            self._tool.check(call.arguments)
            self._business_key = self._derive_key()

        result = await self._until_known()
        sent = self._tool.without_bound(call.arguments)
        if sent != self._proposed and not result.done_by:
            result.edited_to = sent
        return result

    def recall(self) -> bool:
        """Take up the arguments and key of the last intent, if there is one."""
        call, intent = self._call, self._intents.get(Intent)
        if intent:
            call.arguments, call.idempotency_key = intent.arguments, intent.key
            if seconds := intent.business_key:
                self._business_key = BusinessKey(call, call.idempotency_key, seconds)
        return intent is not None

    def _refuse_if_abandoned(self) -> None:
        if self._call.run.journal.is_abandoned(self._call.path) and not self._intents.doubtful:
            raise errors.StepFailed(_GIVEN_UP, cause="abandoned")

    async def _refuse_if_stale(self) -> None:
        call = self._call
        stops = call.agent.stops_when_stale(call.name) and not call.is_closing
        if stops and await call.relatives.has_newer_event():
            await approvals.withdraw(call)
            raise errors.StepFailed("A newer event has come, so nothing was sent.", cause=STALE)

    async def free_key(self) -> None:
        """Call once the failure is journaled. Sooner, a new owner might still be sending."""
        if self._business_key:
            await self._business_key.free()

    def _derive_key(self) -> BusinessKey | None:
        if self._definition.business_key is None:
            return None
        key = business_keys.key_of(self._call, self._definition.business_key)
        self._call.idempotency_key = key
        return BusinessKey(self._call, key, self._definition.business_key_seconds)

    async def _until_known(self) -> Result:
        call, intents = self._call, self._intents
        while True:
            if self._business_key and (earlier := await self._business_key.reserve(intents)):
                return earlier
            if intents.doubtful and not self._may_resend():
                if result := await doubts.settle(call, self._tool, intents):
                    return await self._keep(result)
                self._give_up_if_never_applied()
                continue
            try:
                data = await self._tool.breaker.call(
                    call.run,
                    call.path,
                    self._send,
                    repeatable=self._definition.idempotent,
                    policy=call.execution,
                )
            except (errors.Uncertain, errors.Refused, errors.StepFailed, _CannotResend) as fault:
                if not intents.doubtful:
                    raise
                await intents.mark(Doubt, brief(str(fault)))
            else:
                return await self._keep(Result(data=data))

    async def _keep(self, result: Result) -> Result:
        if self._business_key:
            await self._business_key.keep(result.data)
        return result

    def _may_resend(self) -> bool:
        if not self._definition.idempotent or self._intents.get(Doubt):
            return False
        send_within = self._call.execution.send_within_seconds
        latest = self._call.run.journal.now_ms() + send_within * 1000
        return all(latest < intent.key_kept_until for intent in self._intents.doubtful)

    def _give_up_if_never_applied(self) -> None:
        intents = self._intents
        absences = sum(bool(intents.get(Absent, n)) for n in range(1, intents.count + 1))
        allowed = (self._call.execution.max_retries + 1) * self._call.run.journal.tries
        if absences >= allowed:
            raise errors.StepFailed(
                f"The call was sent {absences} times and never took effect.", cause="tool_failed"
            )

    async def _send(self) -> Any:
        await self._call.run.activity.checkpoint()
        await self._call.run.journal.store.check_guards()
        async with attempts.prepared(self._call, self._tool) as attempt:
            self._refuse_if_abandoned()
            resending = bool(self._intents.doubtful)
            if resending and not self._may_resend():
                raise _CannotResend("the server no longer keeps its idempotency key")
            if not resending and not self._call.is_closing:
                # It may have waited since these were first checked.
                gates.refuse_write_on_unconfirmed_data(self._call.run.journal)
                await self._refuse_if_stale()
            self._tool.check(self._call.arguments)
            try:
                return await self._attempt(attempt)
            except errors.TooLateToSend:
                await self._intents.mark(Unsent, "its send-by time had passed")
                raise errors.TryAgain from None
            except (errors.Unavailable, errors.Refused) as fault:
                await self._intents.mark(Unsent, brief(str(fault)))
                status = fault.status if isinstance(fault, errors.RefusedByServer) else None
                if resending and status == _STILL_IN_PROGRESS:
                    raise errors.Uncertain(
                        "the server is still working on the first attempt"
                    ) from None
                raise
            except errors.BrokenContract as fault:
                # A reply can be garbled on its way; a function's result cannot.
                retry = self._definition.http is not None
                raise errors.Uncertain(
                    f"the reply broke its contract: {fault}", retry=retry
                ) from None

    async def _attempt(self, attempt: attempts.ReadyAttempt) -> Any:
        call, journal = self._call, self._call.run.journal
        send_within = call.execution.send_within_seconds
        now, deadline = journal.now_ms(), time.monotonic() + send_within
        by_the_wall = time.time() + send_within
        send_by = now + int(send_within * 1000)
        intent = Intent(arguments=call.arguments, key=call.idempotency_key, send_by=send_by)
        intent.tool, intent.round = call.name, call.round
        if self._definition.idempotent:
            intent.key_kept_until = now + int(self._definition.idempotent_for_seconds * 1000)
        if self._business_key:
            intent.business_key = self._definition.business_key_seconds
        await self._intents.add(intent, call.execution.wait_for_replicas)
        await journal.attest()
        await call.run.back_up()
        if call.run.activity.is_abandoned and len(self._intents.doubtful) == 1:
            await self._intents.mark(Unsent, "the handler gave the call up")
            raise errors.StepFailed(_GIVEN_UP, cause="abandoned")

        def last_check() -> None:
            # The wall clock can be set back, and the monotonic one stops while a host sleeps.
            if (
                time.monotonic() > deadline
                or time.time() > by_the_wall
                or journal.now_ms() > send_by
            ):
                raise errors.TooLateToSend

        contract = self._tool.contract
        return await attempt.send(
            lambda reply: contract.apply(reply, call.variables()), last_check=last_check
        )
