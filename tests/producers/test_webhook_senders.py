"""Stripe's and Slack's deliveries are signed by their own libraries."""

import base64
import hmac
import json
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

from slack_sdk.signature import SignatureVerifier
from stripe import WebhookSignature

from tests.support.apps import app

SECRET = "whsec_a-secret-of-the-sender"
ECHO = app(handler="tests.support.handlers:echo")


def in_base64(message):
    return base64.b64encode(hmac.digest(SECRET.encode(), message, "sha256")).decode()


def stripe(body, at):
    signed = WebhookSignature.generate_signature_header(body.decode(), SECRET, timestamp=at)
    return {"Stripe-Signature": signed.replace(",", f",v1={'0' * 64},", 1)}


def slack(body, at):
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=str(at), body=body)
    return {"X-Slack-Request-Timestamp": str(at), "X-Slack-Signature": signature}


def zendesk(body, at):
    stamp = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "X-Zendesk-Webhook-Signature-Timestamp": stamp,
        "X-Zendesk-Webhook-Signature": in_base64(stamp.encode() + body),
        "X-Zendesk-Webhook-Invocation-Id": "8350205582",
    }


def shopify(body, at):
    about = {"X-Shopify-Topic": "orders/paid", "X-Shopify-Event-Id": "e-1"}
    return about | {"X-Shopify-Hmac-Sha256": in_base64(body), "X-Shopify-Webhook-Id": str(at)}


SENDERS = {sign.__name__: sign for sign in (stripe, slack, zendesk, shopify)}


async def serve(stage, **routes):
    _, url = await stage.serve("ingest", ECHO | {"webhooks": routes})

    async def post(name, body, headers):
        return await stage.http.post(f"{url}/webhooks/{name}", content=body, headers=headers)

    return url, post


async def test_each_sender_is_verified_and_its_retry_is_one_task(stage):
    _, post = await serve(stage, **{name: {"verify": {name: SECRET}} for name in SENDERS})
    now, event = int(time.time()), {"id": "evt_1", "event_id": "Ev1", "text": "blåbær"}
    first, retry = (json.dumps(event | {"attempt": n}, ensure_ascii=False).encode() for n in (1, 2))
    for name, sign in SENDERS.items():
        attempts = [(first, sign(first, now)), (retry, sign(retry, now + 1))]
        unsigned = {f"ce-{part}": "1.0" for part in ("specversion", "source", "type", "id")}
        unsigned["content-type"] = "application/x-www-form-urlencoded"
        attempts += [(first, sign(first, now) | unsigned)]
        attempts += [(first, sign(retry, now)), (first, {})]
        attempts += [(first, dict.fromkeys(sign(first, now), "t=1e999,v1=x"))]
        attempts += [(first, sign(first, now - 600))] * (name != "shopify")
        statuses = [(await post(name, *attempt)).status_code for attempt in attempts]
        assert statuses == [200] * 3 + [401] * (len(attempts) - 3), name
    await stage.run(ECHO)
    await stage.lag_is_zero()
    assert set(await stage.outcomes(4)) == {"evt_1", "Ev1", "8350205582", "orders/paid:e-1"}


async def test_slack_gets_its_challenge_back_and_its_token_is_not_published(stage):
    _, post = await serve(stage, slack={"verify": {"slack": SECRET}})
    test = json.dumps({"type": "url_verification", "challenge": "c-42", "token": "old"}).encode()
    assert (await post("slack", test, {})).status_code == 401
    answer = await post("slack", test, slack(test, int(time.time())))
    assert (answer.status_code, answer.text) == (200, "c-42")
    form = {"content-type": "application/x-www-form-urlencoded"}
    for fields in ({"command": "/ask", "token": "old"}, {"payload": '{"type": "click"}'}):
        body = urlencode(fields).encode()
        answer = await post("slack", body, slack(body, int(time.time())) | form)
        assert (answer.status_code, answer.text) == (200, "")
    await stage.run(ECHO)
    await stage.lag_is_zero()
    outputs = sorted(json.dumps(o["output"]) for o in (await stage.outcomes(2)).values())
    assert outputs == ['{"command": "/ask"}', '{"type": "click"}']


async def test_cloudevents_are_known_by_their_source_and_id_in_every_mode(stage):
    url, post = await serve(stage, bus={"verify": {"bearer": SECRET}})
    login, about = {"Authorization": f"Bearer {SECRET}"}, {"specversion": "1.0", "type": "paid"}

    async def binary(**attributes):
        headers = {f"ce-{name}": text for name, text in (about | attributes).items()}
        return (await post("bus", b'{"n": 1}', login | headers)).status_code

    async def structured(kind, content):
        headers = login | {"content-type": f"application/{kind}+json; charset=utf-8"}
        return (await post("bus", json.dumps(content).encode(), headers)).status_code

    def whole(number):
        return about | {"id": number, "source": "/blå", "data": {"n": 1}}

    assert [await binary(id=n, source="/bl%C3%A5") for n in "112"] == [202] * 3
    assert (await binary(id="1", source="/other"), await binary(id="9")) == (202, 400)
    assert await structured("cloudevents", whole("1")) == 202
    assert await structured("cloudevents-batch", [whole("3"), whole("4")]) == 202
    assert await structured("cloudevents-batch", [whole("5"), {}]) == 400
    asked = await stage.http.options(f"{url}/webhooks/bus", headers={"WebHook-Request-Origin": "a"})
    assert asked.headers["WebHook-Allowed-Origin"] == "a"
    await stage.run(ECHO)
    await stage.lag_is_zero()
    assert [o["output"] for o in await stage.messages("outcomes", 5)] == [{"n": 1}] * 5
