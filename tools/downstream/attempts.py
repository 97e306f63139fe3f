"""One attempt of a call, in order: credential, quota, request, masking of secrets, contract."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from stepline.schemas.definitions.signatures import CallContext
from stepline.schemas.errors import BrokenContract, CredentialRefused, GrantGone, Held, TryAgain
from stepline.schemas.support import secrets
from stepline.schemas.wire import files
from stepline.tools.calls import Call, ReadyTool
from stepline.tools.kinds.invoker import Attempt, RawReply

from .credentials import Credential
from .quotas import Permit

T = TypeVar("T")


@dataclasses.dataclass(slots=True)
class ReadyAttempt:
    call: Call
    tool: ReadyTool
    context: CallContext
    permit: Permit

    async def send(self, check: Callable[[RawReply], T], **options: Any) -> T:
        """Send, and return what `check` makes of the reply. The options are those of Attempt."""
        call, tool = self.call, self.tool
        try:
            with secrets.in_use(self.context.token), self.permit.sending():
                arguments = tool.with_key(call.arguments, call.idempotency_key)
                options |= {"variables": call.variables, "event_key": call.event.record.key}
                reply = await tool.invoker.invoke(Attempt(arguments, self.context, **options))
                reply.body = files.masked(secrets.scrub(reply.body))
                reply.files = reply.files and files.masked(reply.files)
                if 200 <= reply.status < 300:
                    await tool.drift.note_reply(call.run, reply.body)
                checked = check(reply)
        except BrokenContract as error:
            await tool.drift.note_violation(call.run, call.event, error)
            raise
        if reply.withheld:
            await tool.drift.note_withheld(call.run, call.event, reply.withheld)
        return checked


@contextlib.asynccontextmanager
async def prepared(call: Call, tool: ReadyTool) -> AsyncIterator[ReadyAttempt]:
    """All waiting happens before the block, so that a write's intent is sent at once."""
    context, credentials = call.context(tool.definition), tool.credentials
    credential = await _credential(call, tool, context)
    if credential:
        headers = context.headers | {"Authorization": f"{credential.scheme} {credential.token}"}
        context = dataclasses.replace(context, headers=headers, token=credential.token)
    may_be_stale = bool(credential and credential.may_be_stale)
    per_user = bool(credentials and credentials.per_user)
    holder = _holder(call, tool, per_user=per_user)
    try:
        async with tool.limiter.admitted(call.run, call.event, holder=holder) as permit:
            yield ReadyAttempt(call, tool, context, permit)
    except CredentialRefused:
        if credentials and credential:
            credentials.forget(context, credential)
            if may_be_stale:
                raise TryAgain from None
        if per_user:
            raise _no_grant(call, "the server refuses the user's token") from None
        raise


async def _credential(call: Call, tool: ReadyTool, context: CallContext) -> Credential | None:
    try:
        return await tool.credentials.get(context) if tool.credentials else None
    except GrantGone as error:
        raise _no_grant(call, str(error)) from None


def _no_grant(call: Call, why: str) -> Held:
    """One user's trouble is no outage of the tool, so only that user's tasks wait."""
    reason = f"user {call.event.identity.user} has no grant for {call.name}: {why}"
    return Held(reason, retry_after=call.execution.recheck_grant_seconds)


def _holder(call: Call, tool: ReadyTool, *, per_user: bool) -> list[str | None] | None:
    """Whose credential the call sends. None if all send the same."""
    identity = call.event.identity
    if per_user:
        return [identity.tenant, identity.user]
    # Without `auth`, a function or a bound argument may well choose the tenant's own.
    may_choose = not tool.credentials and (tool.definition.python or tool.definition.bind)
    return [identity.tenant] if may_choose and identity.tenant else None
