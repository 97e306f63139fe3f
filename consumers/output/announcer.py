"""Makes sure that someone hears of a question for a person: on a topic, and by webhook."""

from standardwebhooks import Webhook as Signer

from stepline.agents.program import Program
from stepline.schemas.definitions.app import Webhook
from stepline.schemas.errors import BrokenContract, Unavailable, Uncertain
from stepline.schemas.support import clock, exact_json
from stepline.schemas.wire import Event
from stepline.schemas.wire.messages import Request
from stepline.state.journal.entries import Note
from stepline.state.runs import Run, Wait
from stepline.tools.downstream.transport import build_request
from stepline.tools.questions import full_request

from .outbox import Outbox

_WEBHOOK_SECONDS = 5
_FIRST_RETRY_MS = 1000
_LAST_RETRY_MS = 300_000


class Announcer:
    def __init__(self, program: Program, outbox: Outbox) -> None:
        self._agent = program.name
        self._outbox = outbox
        self._webhook = program.app.approval_webhook
        self._transport = program.catalogue.transport

    async def announce(self, run: Run, event: Event) -> None:
        """Each is announced at least once. A webhook that fails adds a wait for its next try."""
        asked = list({w.question.id: w.question for w in run.waiting.parked if w.question}.values())
        if not asked:
            return
        journal = run.journal
        # Listed first, so that whoever hears of a request can answer it at once.
        await journal.explain(
            run.waiting.parked[0].reason, requests=exact_json.dumps([q.given() for q in asked])
        )
        for request in (full_request(self._agent, event, item) for item in asked):
            if not journal.get(f"{request.id}/published"):
                await self._outbox.request(event, journal.claim.seal, request)
                await journal.append(Note(path=f"{request.id}/published"))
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
            run.waiting.parked.append(
                Wait(f"approval_webhook will be tried again: {error}", now + delay)
            )
        else:
            await run.journal.append(Note(path=f"{request.id}/posted"))

    async def _post(self, webhook: Webhook, request: Request) -> None:
        body, now = exact_json.dumps(request), clock.now()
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
