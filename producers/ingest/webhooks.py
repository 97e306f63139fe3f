"""Receives signed deliveries at POST /webhooks/NAME, and answers once Kafka has them."""

from collections.abc import Mapping

from aiohttp import web

from stepline.producers import outgoing
from stepline.producers.kafka import Outgoing, Sender
from stepline.schemas.definitions.ingest import Route
from stepline.schemas.errors import JsonError, SteplineError, TooLarge, Unavailable
from stepline.schemas.support import exact_json, log

from . import signatures

# Senders give up after about ten seconds, and should hear from us before that.
_KAFKA_SECONDS = 5


def route(routes: Mapping[str, Route], sender: Sender) -> web.RouteDef:
    async def receive(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in routes:
            return web.Response(status=404, text="There is no webhook of this name.")
        status, text = await _deliver(routes[name], request, sender)
        if status != 202:
            log.warning("webhook refused", webhook=name, status=status, reason=text)
        return web.Response(status=status, text=text)

    return web.post("/webhooks/{name}", receive)


async def _deliver(terms: Route, request: web.Request, sender: Sender) -> tuple[int, str]:
    try:
        body = await request.clone(client_max_size=terms.max_bytes).read()
        if not signatures.is_authentic(terms.verify, request.headers, body):
            return 401, "The signature or token is missing, wrong or too old."
        await sender.send(_record(terms, request.headers, body), _KAFKA_SECONDS)
    except (web.HTTPRequestEntityTooLarge, TooLarge):
        return 413, f"A delivery may have {terms.max_bytes} bytes, within Kafka's own limit."
    except JsonError as error:
        return 400, f"The body must be JSON, not a form or text: {error}."
    except Unavailable:
        return 503, "Kafka has not confirmed it. Send it again."
    except SteplineError as error:
        return 422, str(error)
    return 202, "Stored."


def _record(terms: Route, sent: Mapping[str, str], body: bytes) -> Outgoing:
    headers = {name.lower(): text for name, text in sent.items()}
    event, verify = exact_json.loads(body), terms.verify
    rules = {"event_id": terms.id, "key": terms.key, "user": terms.user, "tenant": terms.tenant}
    labels = outgoing.by_rules(rules, {"event": event, "headers": headers})
    stated = headers.get("x-github-delivery" if verify.github else "webhook-id")
    if labels.get("event_id") is None:
        labels["event_id"] = (
            stated or exact_json.digest(event, labels.get("user"), labels.get("tenant"))[:32]
        )
    kept = [*map(str.lower, terms.keep_headers), *(["x-github-event"] if verify.github else [])]
    return outgoing.event_record(
        terms.topic,
        body,
        **labels,
        traceparent=headers.get("traceparent"),
        headers={name: headers[name] for name in kept if name in headers},
    )
