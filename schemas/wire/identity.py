"""Whom a task acts for. It is fixed when the task is created, and holds no credential."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Identity:
    user: str | None = None
    tenant: str | None = None
    scope: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"user": self.user, "tenant": self.tenant, "scope": list(self.scope)}

    @property
    def for_rules(self) -> dict[str, Any]:
        """An unknown user is missing rather than null, so that a rule which needs one fails."""
        return {name: value for name, value in self.to_json().items() if value is not None}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Identity":
        return cls(stored.get("user"), stored.get("tenant"), tuple(stored.get("scope", ())))
