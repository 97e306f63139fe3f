"""Where the servers are, and the names that Stepline uses on them."""

import os
import re
from dataclasses import dataclass

from stepline.schemas.errors import SteplineError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"


def _required(name: str, example: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise SteplineError(
            f"{name} is not set. Set it to something like {example}, "
            "or run `stepline dev` and use the addresses that it prints."
        )
    return value


def kafka_servers() -> str:
    return _required("STEPLINE_KAFKA", "broker:9092")


def redis_url() -> str:
    return _required("STEPLINE_REDIS", "redis://cache:6379")


def namespace() -> str:
    value = os.environ.get("STEPLINE_NAMESPACE", "")
    if value and not re.fullmatch(NAME_PATTERN, value):
        raise SteplineError("STEPLINE_NAMESPACE takes up to 64 letters, digits, '_' and '-'.")
    return value


@dataclass(frozen=True)
class KafkaNames:
    group: str
    outcomes: str
    dead_letters: str
    parked: str
    approvals: str
    audit: str

    @classmethod
    def of(cls, namespace: str, agent_name: str, agent_id: str) -> "KafkaNames":
        prefix = f"{namespace}." if namespace else ""
        topic = f"{prefix}{agent_name}."
        return cls(
            group=prefix + agent_id,
            outcomes=topic + "outcomes",
            dead_letters=topic + "dead-letters",
            parked=topic + "parked",
            approvals=topic + "approvals",
            audit=topic + "audit",
        )

    @property
    def topics(self) -> list[str]:
        return [self.outcomes, self.dead_letters, self.parked, self.approvals, self.audit]
