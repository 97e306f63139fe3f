"""Receives signed deliveries at POST /webhooks/NAME, and answers once Kafka has them."""

from collections.abc import Mapping

from aiohttp import web

from stepline.producers import outgoing
from stepline.producers.kafka import Outgoing, Sender
from stepline.schemas.definitions.ingest import Route
from stepline.schemas.errors import BadEvent, JsonError, SteplineError, TooLarge, Unavailable
from stepline.schemas.support import exact_json, log, private
from stepline.schemas.wire import Record, envelopes

from . import cloud_events, senders, signatures

_PATH = "/webhooks/{name}"


def routes_for(routes: Mapping[str, Route], sender: Sender) -> list[web.RouteDef]:
    def terms_of(request: web.Request) -> Route:
        if request.match_info["name"] not in routes:
            raise web.HTTPNotFound(text="There is no webhook of this name.")
        return routes[request.match_info["name"]]

    async def receive(request: web.Request) -> web.Response:
        status, text = await _deliver(terms_of(request), request, sender)
        if status >= 300:
            name = request.match_info["name"]
            log.warning("webhook refused", webhook=name, status=status, reason=private(text))
        return web.Response(status=status, text=text)

    async def consent(request: web.Request) -> web.Response:
        """A sender of CloudEvents may ask first. Each delivery must still be authentic."""
        terms_of(request)
        origin = request.headers.get("WebHook-Request-Origin", "*")
        allowed = {"WebHook-Allowed-Origin": origin, "WebHook-Allowed-Rate": "*"}
        return web.Response(headers=allowed | {"Allow": "POST"})

    return [web.post(_PATH, receive), web.options(_PATH, consent)]


async def _deliver(terms: Route, request: web.Request, sender: Sender) -> tuple[int, str]:
    habits = senders.of(terms.verify)
    headers = {name.lower(): text for name, text in request.headers.items()}
    try:
        body = await request.clone(client_max_size=terms.max_bytes).read()
        if not signatures.is_authentic(terms.verify, request.headers, body):
            return 401, "The signature or token is missing, wrong or too old."
        body = habits.json_of(body)
        # No signature covers `ce-id`, so it must not replace an ID that is read from the body.
        has_own_id = terms.id is not None or habits != senders.Habits()
        events = cloud_events.in_delivery(
            {} if has_own_id else headers, body, trusts_headers=bool(terms.verify.bearer)
        )
        if (answer := habits.challenge(exact_json.loads(body or b"null"))) is not None:
            return 200, answer
        records = [_record(terms, habits, headers, *event) for event in events]
        if len(records) == 1:
            await sender.send(records[0], habits.seconds)
        else:
            await sender.send_all(records, habits.seconds)
    except (web.HTTPRequestEntityTooLarge, TooLarge):
        return 413, f"A delivery may have {terms.max_bytes} bytes, within Kafka's own limit."
    except JsonError as error:
        return 400, f"The body must be JSON, not a form or text: {error}."
    except BadEvent as error:
        return 400, str(error)
    except Unavailable:
        return 503, "Kafka has not confirmed it. Send it again."
    except SteplineError as error:
        return 422, str(error)
    return habits.status, habits.answer


def _record(
    terms: Route,
    habits: senders.Habits,
    headers: Mapping[str, str],
    value: bytes,
    envelope: dict[str, str],
) -> Outgoing:
    event = exact_json.loads(value)
    rules = {"event_id": terms.id, "key": terms.key, "user": terms.user, "tenant": terms.tenant}
    labels = outgoing.by_rules(rules, {"event": event, "headers": headers})
    if envelope:  # A CloudEvent is known by its own source and ID.
        encoded = [(name, text.encode(errors="replace")) for name, text in envelope.items()]
        _, attributes = envelopes.unwrap(Record("", 0, 0, value=value, headers=encoded))
        labels.setdefault("key", attributes.get("partitionkey"))
    elif labels.get("event_id") is None:
        labels["event_id"] = (
            habits.event_id(headers, event)
            or exact_json.digest(event, labels.get("user"), labels.get("tenant"))[:32]
        )
    kept = [*map(str.lower, terms.keep_headers), *habits.kept_headers]
    return outgoing.event_record(
        terms.topic,
        value,
        **labels,
        traceparent=headers.get("traceparent"),
        headers={name: headers[name] for name in kept if name in headers} | envelope,
    )
