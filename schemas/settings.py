"""Where the servers are, and the names that Stepline uses on them."""

import dataclasses
import os
import re
import shlex
import socket
from dataclasses import dataclass
from pathlib import Path

from .errors import SteplineError
from .support import secrets

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
_app = "APP"


def read_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SteplineError(f"{path} is not UTF-8 text. Save it as that.") from None
    except OSError as error:
        raise SteplineError(f"Cannot read {path}: {secrets.describe(error)}") from None


def variable(name: str) -> str | None:
    """The environment variable, or else the content of the file that NAME_FILE names."""
    if name in os.environ or not os.environ.get(f"{name}_FILE"):
        return os.environ.get(name)
    value = read_file(os.environ[f"{name}_FILE"])
    secrets.remember_variable(name, value)
    return value


def process_name() -> str:
    # Containers reuse host names and process IDs, and a lease must not outlive its process.
    return f"{socket.gethostname()[:40]}:{os.getpid()}:{os.urandom(3).hex()}"


def _required(name: str, example: str) -> str:
    value = (variable(name) or "").strip()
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


def waits_for_replicas() -> bool:
    value = os.environ.get("STEPLINE_REDIS_WAIT", "").strip().lower() or "all"
    if value not in ("all", "writes"):
        raise SteplineError("STEPLINE_REDIS_WAIT must be `all` or `writes`.")
    return value == "all"


def note_app(reference: str) -> None:
    global _app
    _app = shlex.quote(reference)


def app_reference() -> str:
    """How this process was told of its app, for the commands that messages suggest."""
    return _app


def namespace() -> str:
    value = os.environ.get("STEPLINE_NAMESPACE", "")
    if value and not re.fullmatch(NAME_PATTERN, value):
        raise SteplineError("STEPLINE_NAMESPACE takes up to 64 letters, digits, '_' and '-'.")
    return value


def keys_topic(namespace: str) -> str:
    """Holds the wrapped data keys and the erasures of all agents."""
    return f"{namespace}.stepline.keys".lstrip(".")


@dataclass(frozen=True)
class KafkaNames:
    group: str
    outcomes: str
    dead_letters: str
    parked: str
    approvals: str
    audit: str
    journals: str
    skipped: str
    memory: str
    ticks: str

    @classmethod
    def of(cls, namespace: str, agent_name: str, agent_id: str) -> "KafkaNames":
        prefix = f"{namespace}." if namespace else ""
        topic = f"{prefix}{agent_name}."
        kinds = (field.name for field in dataclasses.fields(cls) if field.name != "group")
        return cls(prefix + agent_id, **{kind: topic + kind.replace("_", "-") for kind in kinds})
