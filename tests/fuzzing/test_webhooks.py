"""Deliveries: their signatures, each sender's habits, and CloudEvents in each mode."""

import base64
import hmac
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from multidict import CIMultiDict

from stepline.producers.ingest import signatures, webhooks
from stepline.schemas.definitions.ingest import Route
from stepline.schemas.support import exact_json
from tests.fuzzing.dice import examples

KEY = b"a-secret-of-twenty-four!"
SECRETS = dict.fromkeys(("github", "stripe", "slack", "zendesk", "shopify"), KEY.decode())
SECRETS |= {"standard": f"whsec_{base64.b64encode(KEY).decode()}"}
SECRETS |= {"hmac": {"secret": KEY.decode(), "header": "X-Signature"}}
ATTRIBUTES = {"specversion": "1.0", "id": "1", "source": "/s", "type": "t", "partitionkey": "k"}
EVENT = {"id": "1", "event_id": "2", "type": "url_verification", "challenge": "c", "token": "t"}


def signed(sender, body):
    def in_hex(prefix=""):
        return hmac.digest(KEY, prefix.encode() + body, "sha256").hex()

    def in_base64(prefix=""):
        return base64.b64encode(bytes.fromhex(in_hex(prefix))).decode()

    at, moment = str(int(time.time())), datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "bearer": {"Authorization": f"Bearer {KEY.decode()}"},
        "github": {"X-Hub-Signature-256": f"sha256={in_hex()}"},
        "hmac": {"X-Signature": in_hex()},
        "shopify": {"X-Shopify-Hmac-Sha256": in_base64()},
        "stripe": {"Stripe-Signature": f"t={at},v1={in_hex(f'{at}.')}"},
        "slack": {
            "X-Slack-Request-Timestamp": at,
            "X-Slack-Signature": f"v0={in_hex(f'v0:{at}:')}",
        },
        "zendesk": {
            "X-Zendesk-Webhook-Signature-Timestamp": moment,
            "X-Zendesk-Webhook-Signature": in_base64(moment),
        },
        "standard": {
            "webhook-id": "1",
            "webhook-timestamp": at,
            "webhook-signature": f"v1,{in_base64(f'1.{at}.')}",
        },
    }[sender]


def route(sender):
    return Route(topic="t", verify={sender: SECRETS.get(sender, KEY.decode())})


def as_received(dice, text):
    """aiohttp keeps a header's bytes that are not UTF-8 as halves of surrogate pairs."""
    return dice.bytes(text.encode()).decode(errors="surrogateescape")


@pytest.mark.parametrize("sender", SECRETS)
def test_no_change_to_its_headers_makes_a_signature_fit_another_body(sender):
    verify, valid = route(sender).verify, signed(sender, b"{}")
    assert signatures.is_authentic(verify, CIMultiDict(valid), b"{}")
    for dice in examples(150):
        with dice:
            headers = CIMultiDict({name: as_received(dice, text) for name, text in valid.items()})
            body = dice.bytes(b"{}")
            assert not signatures.is_authentic(verify, headers, body) or body == b"{}"


async def deliver(terms, headers, body):
    """The status, and the records that were stored."""
    stored = []

    async def read():
        return body

    async def send(record, _):
        stored.append(record)

    async def send_all(records, _):
        stored.extend(records)

    request = SimpleNamespace(headers=CIMultiDict(headers), read=read, clone=lambda **_: request)
    sender = SimpleNamespace(send=send, send_all=send_all)
    status, text = await webhooks._deliver(terms, request, sender)
    text.encode()
    return status, stored


@pytest.mark.parametrize("sender", ["bearer", "github", "stripe", "slack", "shopify"])
async def test_an_authentic_delivery_is_stored_as_json_or_refused(sender):
    terms, structured = route(sender), ATTRIBUTES | {"data": EVENT}
    shapes = [
        ({"x-github-delivery": "1", "x-shopify-event-id": "1", "webhook-id": "1"}, EVENT),
        ({"x-github-event": "push", "traceparent": f"00-{'1' * 32}-{'1' * 16}-01"}, {"id": 1}),
        ({f"ce-{name}": text for name, text in ATTRIBUTES.items()}, EVENT),
        ({"content-type": "application/cloudevents+json"}, structured),
        ({"content-type": "application/cloudevents+json"}, ATTRIBUTES | {"data_base64": "e30="}),
        ({"content-type": "application/cloudevents-batch+json"}, [structured, structured]),
    ]
    statuses = set()
    for dice in examples(150):
        with dice:
            headers, event = dice.choice(shapes)
            body, changed = dice.json(event), dice.choice(list(headers))
            if dice.random() < 0.2:
                body = dice.bytes(urlencode({dice.choice(["payload", "text"]): body}).encode())
            headers = headers | {changed: as_received(dice, headers[changed])}
            status, stored = await deliver(terms, headers | signed(sender, body), body)
            statuses.add(status)
            assert status in (200, 202) or (status in (400, 422) and not stored)
            for record in stored:
                exact_json.loads(record.value)
    assert 400 in statuses
    assert statuses & {200, 202}
