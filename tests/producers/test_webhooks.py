import asyncio
import base64
import hmac
import json
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from tests.support.apps import app
from tests.support.waiting import until

SECRET = base64.b64encode(b"a secret of the webhook").decode()
BODY = b'{"ticket": 7, "amount": 1.10}'
ECHO = app(handler="tests.support.handlers:echo")


def github_headers(body, delivery="d-1"):
    signature = hmac.digest(SECRET.encode(), body, "sha256").hex()
    return {
        "X-Hub-Signature-256": f"sha256={signature}",
        "X-GitHub-Delivery": delivery,
        "X-GitHub-Event": "issues",
    }


def standard_headers(body, age=timedelta()):
    at = datetime.now(UTC) - age
    signature = Webhook(SECRET).sign("d-1", at, body.decode())
    return {
        "webhook-id": "d-1",
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": signature,
    }


def own_headers(body):
    return {"X-Sig": base64.b64encode(hmac.digest(SECRET.encode(), body, "sha512")).decode()}


def bearer_headers(body):
    return {"Authorization": f"Bearer {SECRET if body == BODY else 'wrong'}"}


WAYS = {
    "github": ({"github": SECRET}, github_headers),
    "standard": ({"standard": SECRET}, standard_headers),
    "own": (
        {
            "hmac": {
                "secret": SECRET,
                "header": "X-Sig",
                "algorithm": "sha512",
                "encoding": "base64",
            }
        },
        own_headers,
    ),
    "bearer": ({"bearer": SECRET}, bearer_headers),
}


async def test_only_authentic_deliveries_are_published_and_a_repeat_is_one_task(stage):
    routes = {name: {"verify": verify, "key": f'"{name}"'} for name, (verify, _) in WAYS.items()}
    _, url = await stage.serve("ingest", ECHO | {"webhooks": routes})
    for name, (_, sign) in WAYS.items():
        attempts = [sign(BODY), sign(BODY), sign(b"{}"), {}]
        replies = [
            await stage.http.post(f"{url}/webhooks/{name}", content=BODY, headers=h)
            for h in attempts
        ]
        assert [reply.status_code for reply in replies] == [202, 202, 401, 401]
    old = standard_headers(BODY, timedelta(hours=1))
    assert (
        await stage.http.post(f"{url}/webhooks/standard", content=BODY, headers=old)
    ).status_code == 401

    records = await stage.records(stage.topic)
    assert ([r.value for r in records], SECRET in str(records)) == ([BODY] * 8, False)
    await stage.run(ECHO)
    await stage.lag_is_zero()
    outcomes = {o["key"]: o["event_id"] for o in await stage.messages("outcomes")}
    assert (len(await stage.records("outcomes")), outcomes["github"], outcomes["standard"]) == (
        4,
        "d-1",
        "d-1",
    )


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        (json.dumps({"ticket": 1, "text": "x" * 200}).encode(), 413, "100 bytes"),
        (b"payload=%7B%7D", 400, "not a form"),
        (b"{}", 422, "'ticket' is missing"),
    ],
)
async def test_a_refusal_says_why(stage, body, status, text):
    route = {"verify": {"github": SECRET}, "key": "event.ticket", "max_bytes": 100}
    _, url = await stage.serve("ingest", ECHO | {"webhooks": {"gh": route}})
    reply = await stage.http.post(f"{url}/webhooks/gh", content=body, headers=github_headers(body))
    assert (reply.status_code, text in reply.text) == (status, True)


@pytest.mark.xdist_group("own servers")
async def test_it_answers_503_while_kafka_is_down(own_servers, new_stage):
    stage = await new_stage(own_servers.environment)
    _, url = await stage.serve(
        "ingest", ECHO | {"webhooks": {"gh": {"verify": {"github": SECRET}}}}
    )

    async def answers(status):
        reply = await stage.http.post(
            f"{url}/webhooks/gh", content=BODY, headers=github_headers(BODY)
        )
        return reply.status_code == status

    assert await answers(202)
    own_servers.kafka.child.stop(0)
    assert await answers(503)
    await asyncio.to_thread(own_servers.kafka.start)
    await until(lambda: answers(202))
