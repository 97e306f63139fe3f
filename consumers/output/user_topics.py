"""A worker's outlet for the messages that tasks publish to the user's own topics."""

from collections.abc import Callable, Iterable

from stepline.producers import outgoing
from stepline.producers.kafka import Sender
from stepline.schemas import errors
from stepline.schemas.definitions.publishing import Destination
from stepline.schemas.support import clock
from stepline.tools.formats.encoding import Encoder
from stepline.tools.kinds.publish_tool import Message


def encoder_for(to: Destination) -> Encoder:
    return Encoder(to.topic, to.codec, to.subject, registry=to.registry)


class UserTopics:
    def __init__(self, sender: Sender, destinations: Iterable[Destination]) -> None:
        self._sender = sender
        self._encoders = {id(to): encoder_for(to) for to in destinations}

    async def send(self, message: Message, last_check: Callable[[], None]) -> None:
        to, context = message.destination, message.context
        encoder, event_id = self._encoders[id(to)], context.idempotency_key
        await encoder.prepare()
        headers = {"content-type": encoder.content_type}
        if to.cloudevent:
            headers |= outgoing.cloudevent_headers(to.cloudevent, event_id, clock.now_ms())
        try:
            value = encoder.encode(message.data)
        except errors.ShapeError as error:
            raise errors.Refused(f"The message breaks {encoder.subject}: {error}") from None
        record = outgoing.event_record(
            to.topic,
            value,
            event_id=event_id,
            traceparent=context.headers["traceparent"],
            headers=headers,
        )
        who = {"stepline-user": context.user, "stepline-tenant": context.tenant}
        carried = [*record.headers, *((name, text.encode()) for name, text in who.items() if text)]
        last_check()
        try:
            await self._sender.send(record._replace(key=message.key, headers=carried))
        except errors.TooLarge as error:
            raise errors.Refused(f"{error}. Publish a reference instead.") from None
        except errors.Unavailable as error:  # It may still arrive.
            raise errors.Uncertain(str(error), outage=True) from None
