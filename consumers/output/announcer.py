"""Makes sure that someone hears of a question for a person: on a topic, and by webhook."""

from datetime import UTC, datetime
from typing import Any

from standardwebhooks import Webhook as Signer

from stepline.consumers.output.outbox import Outbox
from stepline.schemas.definitions.app import Webhook
from stepline.schemas.errors import BrokenContract, Unavailable, Uncertain
from stepline.schemas.support import exact_json
from stepline.schemas.wire.events import Event
from stepline.schemas.wire.messages import Request
from stepline.state.runs.run import Run, Wait
from stepline.tools.downstream.transport import Transport, build_request

_WEBHOOK_SECONDS = 5
_FIRST_RETRY_MS = 1000
_LAST_RETRY_MS = 300_000


def full_request(agent: str, event: Event, asked: dict[str, Any]) -> Request:
    key = event.record.key_text
    return Request(
        **asked, task_id=event.task_id, agent=agent, event_id=event.id, key=key, event=event.data
    )


class Announcer:
    def __init__(
        self, agent: str, outbox: Outbox, webhook: Webhook | None, transport: Transport
    ) -> None:
        self._agent = agent
        self._outbox = outbox
        self._webhook = webhook
        self._transport = transport

    async def announce(self, run: Run, event: Event) -> None:
        """Each is announced at least once. A webhook that fails adds a wait for its next try."""
        asked = list({w.request["id"]: w.request for w in run.waits if w.request}.values())
        if not asked:
            return
        journal = run.journal
        # Listed first, so that whoever hears of a request can answer it at once.
        await journal.explain(run.waits[0].reason, requests=exact_json.dumps(asked))
        for request in (full_request(self._agent, event, item) for item in asked):
            if not journal.get(f"{request.id}/published"):
                await self._outbox.request(event, request)
                await journal.append(f"{request.id}/published", "note", None)
            if self._webhook and not journal.get(f"{request.id}/posted"):
                await self._post_or_wait(run, self._webhook, request)

    async def _post_or_wait(self, run: Run, webhook: Webhook, request: Request) -> None:
        try:
            await self._post(webhook, request)
        except (Unavailable, Uncertain, BrokenContract) as error:
            run.log.warning("webhook failed", reason=str(error))
            now = run.journal.now_ms()
            asked = run.journal.get(request.id)
            age = now - asked.at if asked else 0
            delay = min(max(age, _FIRST_RETRY_MS), _LAST_RETRY_MS)
            run.waits.append(Wait(f"approval_webhook will be tried again: {error}", now + delay))
        else:
            await run.journal.append(f"{request.id}/posted", "note", None)

    async def _post(self, webhook: Webhook, request: Request) -> None:
        body, now = exact_json.dumps(request), datetime.now(UTC)
        message_id = exact_json.digest(request.task_id, request.id)[:32]
        headers = {"webhook-id": message_id, "webhook-timestamp": str(int(now.timestamp()))}
        if webhook.secret:
            signer = Signer(webhook.secret.get_secret_value())
            headers["webhook-signature"] = signer.sign(message_id, now, body.decode())
        url = webhook.url.get_secret_value()
        reply = await self._transport.send(
            build_request("POST", url, headers, body, _WEBHOOK_SECONDS), _WEBHOOK_SECONDS
        )
        if not 200 <= reply.status < 300:
            raise Unavailable(f"HTTP {reply.status}")
