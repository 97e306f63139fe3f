"""Turns a record of any format into one of JSON. A task keeps that, and needs no registry."""

import asyncio
import contextlib
import dataclasses
import inspect
from functools import partial
from typing import Any

from stepline.schemas.definitions import Agent
from stepline.schemas.errors import (
    Altered,
    BadEvent,
    Erased,
    JsonError,
    RegistryUnavailable,
    Unavailable,
)
from stepline.schemas.formats import Codec, debezium
from stepline.schemas.support import brief, exact_json, secrets
from stepline.schemas.wire import Event, Intake, Record, envelopes, framing
from stepline.schemas.wire.events import EVENT_ID_HEADER
from stepline.schemas.wire.records import Origin
from stepline.state.vault.seals import SEALED_HEADER
from stepline.state.vault.vault import Vault

from .lookups import Lookups, NotKnownYet
from .registry import VARIABLE, Registry

_AS_IT_IS: Any = object()
_LOOKS = {
    b"\0": "If it names a schema of a registry, remove that setting.",
    b"{": "If it is JSON, remove that setting.",
    b"O": "If it is an Avro container file, give its records one by one.",
}


class DecodingIntake(Intake):
    def __init__(self, agent_id: str, agent: Agent, vault: Vault | None = None) -> None:
        super().__init__(agent_id, agent)
        # Opens the sealed outcomes of other agents.
        self.vault = vault
        self._registry, self._lookups = Registry.if_set(), Lookups()
        has_own = agent.value_schema or agent.key_schema or agent.decoder or agent.debezium
        self._may_decode = bool(has_own or self._registry)
        decoder: Any = agent.decoder
        self._decoder = decoder
        self._decoder_takes: list[str] = []
        with contextlib.suppress(TypeError, ValueError):  # There is none, or it is a builtin.
            self._decoder_takes = list(inspect.signature(decoder).parameters)

    async def load(self, record: Record) -> Event | None:
        """None for a tombstone, or if the filter passes it over. Raises as `decoded` does."""
        record = await self.decoded(record)
        return None if record.value is None else self.read(record)

    async def decoded(self, record: Record) -> Record:
        """Raises BadEvent, RegistryUnavailable or Locked."""
        if record.headers and (namespace := dict(record.headers).get(SEALED_HEADER)) is not None:
            record = await self._opened(record, namespace)
        while True:
            try:
                return self._decoded(record)
            except NotKnownYet as unknown:
                await asyncio.shield(unknown.asking)

    async def _opened(self, record: Record, namespace: bytes) -> Record:
        """An erased message becomes a tombstone."""
        if self.vault is None or namespace != self.vault.namespace.encode():
            raise BadEvent(
                "sealed",
                "The event is sealed with the keys of another namespace. List its topic in "
                "plain_topics of the app that writes it.",
            )
        try:
            value = await self.vault.open_message(record.value or b"")
        except Erased:
            value = None
        except (Altered, ValueError):
            raise BadEvent("sealed", "The event has been altered since it was sealed.") from None
        headers = [header for header in record.headers if header[0] != SEALED_HEADER]
        origin = Origin(record.fingerprint, record.key)
        return dataclasses.replace(record, value=value, headers=headers, origin=origin)

    def tenant_of(self, record: Record) -> str | None:
        if self._agent.identity.tenant:
            with contextlib.suppress(BadEvent, RegistryUnavailable, NotKnownYet):
                record = self._decoded(record)
        return super().tenant_of(record)

    def from_json(self, record: Record) -> Record:
        """For a trial, whose event is JSON whatever the topic holds."""
        if not self._may_decode:
            return record
        origin = Origin(record.fingerprint, record.key)
        return self._with(dataclasses.replace(record, origin=origin), _AS_IT_IS, _AS_IT_IS)

    def _decoded(self, record: Record) -> Record:
        if not self._may_decode or record.origin or record.value is None or self.is_tick(record):
            return record
        self.check_size(record)
        return self._with(record, self._key(record), self._value(record))

    def _with(self, record: Record, key: Any, value: Any) -> Record:
        if key is value is _AS_IT_IS and not self._agent.debezium:
            return record
        decoded = dataclasses.replace(record, origin=Origin(record.fingerprint, record.key))
        try:
            if key is not _AS_IT_IS:
                decoded.key = key.encode() if isinstance(key, str) else exact_json.dumps(key)
                decoded.key = None if key is None else decoded.key
            if value is not _AS_IT_IS:
                decoded.value = exact_json.dumps(value)
        except (JsonError, UnicodeError) as error:
            raise BadEvent("not_json", f"Decoding gave what JSON cannot hold: {error}.") from None
        return _as_change(decoded) if self._agent.debezium else decoded

    def _value(self, record: Record) -> Any:
        if self._decoder:
            return self._by_function(record)
        if self._agent.value_schema:
            return _read(self._agent.value_schema, record.value or b"", "value")
        if self._registry and (found := framing.split(record, "value")):
            return self._by_registry(self._registry, *found, "value")
        envelopes.refuse_other_framing(record)
        return _AS_IT_IS

    def _key(self, record: Record) -> Any:
        if record.key is not None and self._agent.key_schema:
            return _read(self._agent.key_schema, record.key, "key")
        found = framing.split(record, "key") if self._registry else None
        if not (self._registry and found and found[0]):
            return _AS_IT_IS
        # A binary number or UUID can look framed too. Only the subject says that keys are.
        has_schema = partial(self._registry.has, f"{record.topic}-key")
        if not self._lookups.get((record.topic, found[0]), has_schema):
            return _AS_IT_IS
        return self._by_registry(self._registry, *found, "key")

    def _by_registry(
        self, registry: Registry, schema_id: framing.SchemaId, raw: bytes, part: str
    ) -> Any:
        codec = self._lookups.get(schema_id, partial(_fetch, registry, schema_id))
        return _read(codec, raw, part, schema_id)

    def _by_function(self, record: Record) -> Any:
        more = {"key": record.key, "headers": dict(record.headers), "topic": record.topic}
        try:
            wanted = {name: more[name] for name in self._decoder_takes[1:] if name in more}
            return self._decoder(record.value, **wanted)
        except Unavailable as error:
            raise RegistryUnavailable(f"the decoder says: {brief(str(error))}") from None
        except Exception as error:
            reason = f"The decoder raised {secrets.describe_in_code(error)}"
            raise BadEvent("undecodable", reason) from None


async def _fetch(registry: Registry, schema_id: framing.SchemaId) -> Codec:
    try:
        codec = await registry.by_id(schema_id)
    except ValueError as error:
        raise BadEvent("unknown_schema", f"Schema {schema_id} cannot be used: {error}.") from None
    if codec is None:
        raise BadEvent(
            "unknown_schema",
            f"The registry has no schema {schema_id}. Check that {VARIABLE} is the producer's.",
        )
    return codec


def _read(codec: Codec, raw: bytes, part: str, schema_id: framing.SchemaId | None = None) -> Any:
    try:
        codec, start = (codec, 0) if schema_id is None else codec.selected(raw)
        return codec.decode(raw[start:])
    except ValueError as error:
        schema = f"{part}_schema" if schema_id is None else f"schema {schema_id}"
        reason = f"The {part} cannot be read by {schema}: {brief(str(error))}."
        looks = _LOOKS.get(raw[:1]) if schema_id is None else None
        raise BadEvent("undecodable", f"{reason} {looks}" if looks else reason) from None


def _as_change(record: Record) -> Record:
    payload = debezium.payload(envelopes.unwrap(record)[0])
    record.key = record.key and debezium.readable_key(record.key)
    if payload is None:  # The tombstone that follows a delete, in an envelope.
        record.value = None
        return record
    change = debezium.change(payload)
    record.value = exact_json.dumps(change)
    event_id = exact_json.digest(record.topic, change)[:32].encode()
    record.headers = [(EVENT_ID_HEADER, event_id), *record.headers]
    return record
