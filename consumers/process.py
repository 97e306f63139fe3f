"""What the agents of one worker process have in common."""

from dataclasses import dataclass, field

from stepline.producers.kafka import Reader, Sender
from stepline.state.redis.store import RedisStore

from .dispatch.quarantine import Quarantine


@dataclass(frozen=True)
class Process:
    name: str
    store: RedisStore
    reader: Reader
    sender: Sender
    quarantine: Quarantine = field(default_factory=Quarantine)
