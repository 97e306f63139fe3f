"""A journal entry."""

from dataclasses import dataclass
from typing import Any

from stepline.schemas.errors import JsonError, UnusableJournal
from stepline.schemas.support import exact_json
from stepline.state.store import FORMAT_VERSION

# Entries of these kinds are finished steps. The others note what happened on the way to one.
STEP_KINDS = frozenset({"step", "model", "tool", "page", "memory", "failure", "answer", "outcome"})
# An entry of this kind says that all before it is on Kafka, and so is its audit trail.
PUBLISHED = "published"


@dataclass(slots=True)
class Entry:
    path: str
    kind: str
    value: Any
    at: int
    duration_ms: int = 0
    usage: dict[str, int] | None = None
    # Its place in the journal, once it is in one.
    index: int = 0

    @property
    def root(self) -> str:
        return root_of(self.path)

    def encode(self) -> bytes:
        """Also replaces the value with what a resumed task would read, so that both agree."""
        stored = {"v": FORMAT_VERSION, "path": self.path, "kind": self.kind, "at": self.at}
        if self.duration_ms:
            stored["ms"] = self.duration_ms
        if self.usage:
            stored["usage"] = self.usage
        stored["value"] = self.value
        raw, copy = exact_json.round_trip(stored)
        self.value = copy["value"]
        return raw

    @classmethod
    def decode(cls, raw: bytes, index: int) -> "Entry":
        try:
            stored = exact_json.loads(raw, max_depth=exact_json.ENVELOPE_DEPTH)
        except JsonError:
            stored = None
        match stored:
            case {"v": int(version)} if version > FORMAT_VERSION:
                raise UnusableJournal(
                    f"Journal entry {index} has format {version}. Run a newer Stepline."
                )
            case {"v": 1 | 2, "path": str(path), "kind": str(kind), "at": int(at), "value": value}:
                return cls(path, kind, value, at, stored.get("ms", 0), stored.get("usage"))
        # Without its first entry, the event, a task cannot even be given an outcome.
        fix = "Restore it in Redis, or cancel the task" if index else "Restore it in Redis"
        raise UnusableJournal(f"Journal entry {index} cannot be read. {fix}.")


def root_of(path: str) -> str:
    """`turn3` for `turn3/call1`. Entries about the whole task have the empty root."""
    return path.partition("/")[0]
