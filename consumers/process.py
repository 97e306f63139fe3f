"""What the agents of one worker process have in common."""

from stepline.producers.kafka import Reader, Sender
from stepline.state.redis.store import RedisStore

from .dispatch.quarantine import Quarantine
from .keeper import Keeper
from .pulse import Pulse
from .room import Room


class Process:
    def __init__(self, name: str, store: RedisStore, reader: Reader, sender: Sender) -> None:
        self.name = name
        self.store = store
        self.reader = reader
        self.sender = sender
        self.quarantine = Quarantine()
        self.pulse = Pulse(store)
        self.room = Room(store, self.pulse)
        self.keeper = Keeper(store, reader, sender, self.pulse)
        self.kafka_answered_at = 0.0
