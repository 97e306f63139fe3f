"""Protobuf. Its own JSON mapping makes text of 64-bit integers, so the fields are walked here."""

import contextlib
import copy
from collections.abc import Iterator
from datetime import date
from functools import cached_property
from typing import Any

from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from stepline.schemas.support import exact_json

from . import protoc, scalars, times
from .codec import Codec, Place, Source, converted, misfit, require_fields
from .scalars import Form

_SCALARS = {
    Field.CPPTYPE_BOOL: scalars.BOOLEAN,
    Field.CPPTYPE_STRING: scalars.TEXT,
    Field.CPPTYPE_DOUBLE: scalars.DOUBLE,
    Field.CPPTYPE_FLOAT: scalars.FLOAT,
    Field.CPPTYPE_INT32: scalars.integer(32),
    Field.CPPTYPE_INT64: scalars.integer(64),
    Field.CPPTYPE_UINT32: scalars.integer(32, signed=False),
    Field.CPPTYPE_UINT64: scalars.integer(64, signed=False),
}
# Empty messages take two bytes each, however many zeros they stand for.
_MOST_FIELDS = 500_000
_FREE_FORM = {f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue")}


def _in_nanoseconds(form: Form, *, same_sign: bool) -> Form:
    def write(value: Any) -> dict[str, int]:
        count = form.write(value)
        sign = -1 if same_sign and count < 0 else 1
        seconds, nanos = divmod(sign * count, 10**9)
        return {"seconds": scalars.integer(64).write(sign * seconds), "nanos": sign * nanos}

    return Form(lambda m: form.read(m.seconds * 10**9 + m.nanos), write, form.json_schema)


def _write_date(value: Any) -> dict[str, int]:
    with contextlib.suppress(ValueError, TypeError):
        day = date.fromisoformat(value)
        return {"year": day.year, "month": day.month, "day": day.day}
    raise ValueError("text like 2026-01-31")


def _write_decimal(value: Any) -> dict[str, Any]:
    return dict(zip(("value", "scale"), scalars.write_decimal(value), strict=True))


# Messages that stand for one value. Writing gives their fields.
_WELL_KNOWN = {
    "google.protobuf.Timestamp": _in_nanoseconds(times.instant(9), same_sign=False),
    "google.protobuf.Duration": _in_nanoseconds(times.DURATION, same_sign=True),
    "google.type.Date": Form(
        lambda m: f"{m.year:04}-{m.month:02}-{m.day:02}", _write_date, times.DATE.json_schema
    ),
    "google.type.Decimal": Form(
        lambda m: scalars.spelled(scalars.to_decimal(m.value or 0)),
        lambda value: {"value": f"{scalars.to_decimal(value):f}"},
        scalars.NUMBER,
    ),
    "confluent.type.Decimal": Form(
        lambda m: scalars.read_decimal(m.value, m.scale), _write_decimal, scalars.NUMBER
    ),
}


def _scalar(field: Any) -> Form:
    if enum := field.enum_type:
        names = enum.values_by_name

        def write(value: Any) -> int:
            if isinstance(value, str) and value in names:
                return int(names[value].number)
            raise ValueError(f"one of {', '.join(names)}")

        def read(number: int) -> Any:
            return getattr(enum.values_by_number.get(number), "name", number)

        return Form(read, write, {"type": "string", "enum": list(names)})
    return scalars.BYTES if field.type == Field.TYPE_BYTES else _SCALARS[field.cpp_type]


def _single_value(kind: Any) -> Form | None:
    if kind.file.name != "google/protobuf/wrappers.proto":
        return _WELL_KNOWN.get(kind.full_name)
    inner = _scalar(kind.fields[0])
    return Form(
        lambda m: inner.read(m.value), lambda v: {"value": inner.write(v)}, inner.json_schema
    )


def _map_parts(field: Any) -> Any:
    kind = field.message_type
    return kind.fields if kind and kind.GetOptions().map_entry else None


def _data(message: Any, budget: list[int]) -> Any:
    kind = message.DESCRIPTOR
    if form := _single_value(kind):
        return form.read(message)
    if kind.full_name in _FREE_FORM:
        return json_format.MessageToDict(message)
    budget[0] -= len(kind.fields)
    if budget[0] < 0:
        raise ValueError("its JSON would be too large")
    data: dict[str, Any] = {}
    for unread in UnknownFieldSet(message):  # Those of a newer schema are passed over.
        if field := kind.fields_by_number.get(unread.field_number):
            if field.is_repeated or not (field.enum_type and unread.wire_type == 0):
                raise ValueError(f"the field {field.name} has another type")
            data[field.name] = unread.data
    for field in kind.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if parts := _map_parts(field):
            data[field.name] = {
                _key_text(k): _item(parts[1], value[k], budget) for k in sorted(value)
            }
        elif field.is_repeated:
            data[field.name] = [_item(field, item, budget) for item in value]
        else:
            data[field.name] = _item(field, value, budget)
    return data


def _key_text(key: Any) -> str:
    return key if isinstance(key, str) else exact_json.dumps(key).decode()


def _item(field: Any, value: Any, budget: list[int]) -> Any:
    return _data(value, budget) if field.message_type else _scalar(field).read(value)


def _message(kind: Any, value: Any, place: Place) -> Any:
    new = message_factory.GetMessageClass(kind)
    if form := _single_value(kind):
        return new(**converted(form.write, value, place))
    if kind.full_name in _FREE_FORM:
        try:
            return json_format.ParseDict(value, new())
        except (json_format.ParseError, TypeError, OverflowError):
            raise misfit(place, f"a {kind.name}", value) from None
    known = kind.fields_by_name
    if isinstance(value, dict):
        value = {
            name: item for name, item in value.items() if item is not None or name not in known
        }
    require_fields(value, known, (field.name for field in kind.fields if field.is_required), place)
    for choice in kind.oneofs:
        if sum(field.name in value for field in choice.fields) > 1:
            raise misfit(place, f"only one of {', '.join(f.name for f in choice.fields)}", value)
    message = new()
    for name, item in value.items():
        _set(message, known[name], item, (*place, name))
    return message


def _set(message: Any, field: Any, value: Any, place: Place) -> None:
    held = getattr(message, field.name)
    if parts := _map_parts(field):
        if not isinstance(value, dict):
            raise misfit(place, "an object", value)
        for text, item in value.items():
            at, is_text = (*place, text), parts[0].type == Field.TYPE_STRING
            key = _built(parts[0], text if is_text else converted(_key_of, text, at), at)
            if parts[1].message_type:
                held[key].CopyFrom(_built(parts[1], item, at))
            else:
                held[key] = _built(parts[1], item, at)
    elif field.is_repeated:
        if not isinstance(value, list):
            raise misfit(place, "an array", value)
        held.extend(_built(field, item, (*place, number)) for number, item in enumerate(value))
    elif field.message_type:
        held.CopyFrom(_built(field, value, place))
        held.SetInParent()
    else:
        setattr(message, field.name, _built(field, value, place))


def _key_of(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return exact_json.loads(text)
    raise ValueError("a number, true or false as the key")


def _built(field: Any, value: Any, place: Place) -> Any:
    if field.message_type:
        return _message(field.message_type, value, place)
    return converted(_scalar(field).write, value, place)


def _described(kind: Any, within: tuple[str, ...]) -> dict[str, Any]:
    if form := _single_value(kind):
        return form.json_schema
    if kind.full_name in _FREE_FORM or kind.full_name in within:
        return {}

    def item(field: Any) -> dict[str, Any]:
        if field.message_type:
            return _described(field.message_type, (*within, kind.full_name))
        return _scalar(field).json_schema

    def whole(field: Any) -> dict[str, Any]:
        if parts := _map_parts(field):
            return {"type": "object", "additionalProperties": item(parts[1])}
        return {"type": "array", "items": item(field)} if field.is_repeated else item(field)

    properties = {field.name: whole(field) for field in kind.fields}
    required = [field.name for field in kind.fields if field.is_required]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _varint(number: int) -> bytes:
    """In zigzag form, of a number that is not negative."""
    number, low = divmod(number * 2, 128)
    parts = [low]
    while number:
        parts[-1] |= 128
        number, low = divmod(number, 128)
        parts.append(low)
    return bytes(parts)


class Protobuf(Codec):
    """Of one message of a schema: the first, unless another is selected or named."""

    content_type = "application/protobuf"

    def __init__(self, source: Source) -> None:
        self.source = source
        pool, files = descriptor_pool.DescriptorPool(), protoc.files_of(source)
        for file in files:
            pool.Add(file)
        self._named: dict[str, Protobuf] = {}
        self._by_selector: dict[bytes, set[str]] = {b"\0": set()}
        self._kind: Any = None
        # Confluent's Java client counts nested messages without the entries of maps; Python's with.
        for counts_maps in (True, False):
            for path, name in _messages(files[-1].message_type, (), files[-1].package, counts_maps):
                own = self._named[name] = self if path == (0,) else copy.copy(self)
                own._kind = pool.FindMessageTypeByName(name)
                own.message_name = name
                own.selector = b"".join(map(_varint, (len(path), *path)))
                self._by_selector.setdefault(own.selector, set()).add(name)
        if self._kind is None:
            raise ValueError("this Protobuf schema has no message")
        self.selector = b"\0"  # The short form for the first message.
        self._by_selector[self.selector].add(self._kind.full_name)

    def selected(self, framed: bytes) -> tuple[Codec, int]:
        for selector, names in self._by_selector.items():
            if framed.startswith(selector) and len(names) == 1:
                return self._named[min(names)], len(selector)
            if framed.startswith(selector):
                either = " or ".join(sorted(names))
                raise ValueError(f"it may be {either}; declare nested messages before map fields")
        raise ValueError("it names no message of the schema")

    def named(self, message: str) -> Codec:
        names = self._named
        for name, codec in names.items():
            if message in (name, name.removeprefix(f"{codec._kind.file.package}.")):
                return codec
        raise ValueError(f"there is no message '{message}'; the schema has: {', '.join(names)}")

    def decode(self, raw: bytes) -> Any:
        try:
            message = message_factory.GetMessageClass(self._kind).FromString(raw)
            if message.IsInitialized():
                return _data(message, [max(_MOST_FIELDS, len(raw))])
        except (DecodeError, json_format.Error):
            raise ValueError(f"it is no {self._kind.full_name}") from None
        raise ValueError("a required field is missing")

    def encode(self, data: Any) -> bytes:
        return bytes(_message(self._kind, data, ()).SerializeToString(deterministic=True))

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        return _described(self._kind, ())


def _messages(
    listed: Any, above: tuple[int, ...], prefix: str, counts_maps: bool
) -> Iterator[tuple[tuple[int, ...], str]]:
    for index, kind in enumerate(k for k in listed if counts_maps or not k.options.map_entry):
        name = f"{prefix}.{kind.name}".lstrip(".")
        if not kind.options.map_entry:
            yield (*above, index), name
            yield from _messages(kind.nested_type, (*above, index), name, counts_maps)
