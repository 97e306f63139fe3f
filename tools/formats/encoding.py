"""Gives data the bytes that a topic's readers expect."""

from typing import Any

from stepline.schemas.errors import RegistryUnavailable, SteplineError
from stepline.schemas.formats import Codec
from stepline.schemas.support import exact_json
from stepline.schemas.wire import framing

from .registry import VARIABLE, Registry


class Encoder:
    """With a schema or a subject, and a registry, records are framed. Call `prepare` first."""

    def __init__(
        self, topic: str, schema: Codec | None, subject: str | None, *, registry: bool = True
    ) -> None:
        self.codec = schema
        self.subject, _, self._message = (subject or f"{topic}-value").partition("#")
        self._registry = Registry.if_set() if registry and (schema or subject) else None
        self._schema_id: int | None = None
        if subject and not self._registry:
            raise SteplineError(f"The subject '{subject}' needs a registry. Set {VARIABLE}.")

    @property
    def content_type(self) -> str:
        return self.codec.content_type if self.codec else "application/json"

    async def prepare(self, *, register: bool = True) -> bool:
        """False if the schema has yet to be registered. Raises RegistryUnavailable."""
        if self._registry is None or self._schema_id is not None:
            return True
        if self.codec:
            found = await self._registry.find(self.subject, self.codec.source, register=register)
            self._schema_id = found["id"] if found else None
            return found is not None
        try:
            if (latest := await self._registry.latest(self.subject)) is None:
                raise ValueError("the registry does not have it; subjects are usually TOPIC-value")
            self.codec = latest[1].named(self._message) if self._message else latest[1]
        except ValueError as error:
            raise RegistryUnavailable(f"cannot use the subject {self.subject}: {error}") from None
        self._schema_id = latest[0]
        return True

    def encode(self, data: Any) -> bytes:
        """Raises ShapeError."""
        if self.codec is None:
            return exact_json.dumps(data)
        if self._schema_id is None:
            return self.codec.encode(data)
        return framing.framed(self._schema_id, self.codec.selector + self.codec.encode(data))
