"""Avro. fastavro reads and writes the bytes, and each single value takes our JSON form."""

import io
import json
import re
from functools import cached_property, partial
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS
from fastavro.schema import UnknownType

from stepline.schemas.errors import Problem, ShapeError
from stepline.schemas.support import describe

from . import avro_bytes, scalars, times
from .codec import Codec, Place, Source, converted, misfit, require_fields
from .scalars import Form

VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
# A logical type of our own, so that fastavro's stay as they are for the rest of the process.
_OURS = "stepline"
_INEXACT = {"double": 1, "float": 2}
_PRIMITIVES = {
    "null": scalars.NULL,
    "boolean": scalars.BOOLEAN,
    "string": scalars.TEXT,
    "int": scalars.integer(32),
    "long": scalars.integer(64),
    "float": scalars.FLOAT,
    "double": scalars.DOUBLE,
    "bytes": scalars.BYTES,
}


def _read_marked(data: Any, schema: Any, _: Any) -> Any:
    return schema[_OURS].form.read(data)


for _type in ("int", "long", "float", "double", "bytes", "fixed", "record"):
    LOGICAL_READERS[f"{_type}-{_OURS}"] = _read_marked


class _Mark:
    """Carries a form through fastavro, which copies schemas but leaves this alone."""

    def __init__(self, form: Form) -> None:
        self.form = form


def _special_form(schema: dict[str, Any]) -> Form | None:
    kind, logical, connect = schema["type"], schema.get("logicalType"), schema.get("connect.name")
    if kind in ("int", "long"):
        time = times.AVRO.get(str(logical)) or times.CONNECT.get(str(connect))
        fit = _PRIMITIVES[kind].write
        return time and time._replace(write=lambda value: fit(time.write(value)))
    if kind in ("bytes", "fixed") and logical == "decimal":
        scale, limits = schema.get("scale", 0), (schema.get("precision"), schema.get("size", 0))
        if not (type(scale) is int and type(limits[0]) is int):
            raise ValueError("a decimal's precision and scale must be whole numbers")
        if type(limits[1]) is not int or max(abs(scale), limits[1]) > scalars.MOST_DIGITS:
            raise ValueError(f"a decimal's scale and size must be at most {scalars.MOST_DIGITS}")
        sizes: Any = limits
        read = partial(scalars.read_decimal, scale=scale)
        return Form(
            read, lambda value: scalars.write_decimal(value, scale, *sizes)[0], scalars.NUMBER
        )
    if kind == "fixed":
        if type(schema["size"]) is not int or schema["size"] < 0:
            raise ValueError("the size of a fixed must be a whole number")
        return scalars.UUID if logical == "uuid" and schema["size"] == 16 else scalars.BYTES
    if kind == "record" and connect == VARIABLE_DECIMAL:
        return Form(
            lambda parts: scalars.read_decimal(scalars.BYTES.write(parts["value"]), parts["scale"]),
            lambda value: dict(zip(("value", "scale"), scalars.write_decimal(value), strict=True)),
            scalars.NUMBER,
        )
    return _PRIMITIVES[kind] if kind in ("float", "double", "bytes") else None


def _marked(schema: Any) -> Any:
    if isinstance(schema, list):
        if any(isinstance(branch, list) for branch in schema):
            raise ValueError("a union cannot hold a union")
        return list(map(_marked, schema))
    if schema in ("float", "double", "bytes"):
        schema = {"type": schema}
    if isinstance(schema, str):
        return schema
    if not (isinstance(schema, dict) and isinstance(schema.get("type"), str)):
        raise ValueError('a type must be a name, a list, or an object whose "type" is a name')
    result = {name: value for name, value in schema.items() if name != "logicalType"}
    if schema["type"] in ("record", "error") and not isinstance(schema.get("fields"), list):
        raise ValueError("a record needs a list of fields")
    if schema["type"] == "enum" and not isinstance(schema.get("symbols"), list):
        raise ValueError("an enum needs a list of symbols")
    for nested in result.keys() & {"items", "values"}:
        result[nested] = _marked(result[nested])
    if "fields" in result:
        result["fields"] = list(map(_marked_field, result["fields"]))
    if form := _special_form(schema):
        result |= {"logicalType": _OURS, _OURS: _Mark(form)}
    return result


def _marked_field(field: dict[str, Any]) -> dict[str, Any]:
    """Its default is set aside. fastavro's checks of one would fail for a marked type."""
    if not isinstance(field["name"], str):
        raise ValueError("a field's name must be text")
    own = {name: value for name, value in field.items() if name != "default"}
    return own | {
        "type": _marked(field["type"]),
        _OURS: [field["default"]] if "default" in field else [],
    }


class Avro(Codec):
    content_type = "application/avro"

    def __init__(self, source: Source) -> None:
        self.source = source
        self._named: dict[str, Any] = {}
        try:
            for each in (*source.all_references().values(), source):
                self._schema = fastavro.parse_schema(_marked(json.loads(each.text)), self._named)
        except UnknownType as error:
            name = error.name["type"] if isinstance(error.name, dict) else error.name
            raise ValueError(
                f"this is no usable Avro schema: the type {name!r} is not one of Avro's, and is "
                "not defined before its use"
            ) from None
        except Exception as error:  # fastavro raises many kinds.
            # Some go on to quote the schema, with our marks in it.
            problem = str(error) if isinstance(error, ValueError) else describe(error)
            problem = re.sub(r"(\{'type': '\w+')[^\n]*|\{.*", r"\1", problem)
            raise ValueError(f"this is no usable Avro schema: {problem}") from None
        if not (isinstance(self._schema, dict) and "__named_schemas" in self._schema):
            # Only a record remembers the types that it names. One around it adds no bytes.
            wrapper = {
                "type": "record",
                "name": "_",
                "fields": [{"name": "_", "type": self._schema}],
            }
            self._whole = wrapper | {"__fastavro_parsed": True, "__named_schemas": self._named}
        else:
            self._whole = self._schema

    def _resolved(self, schema: Any) -> Any:
        if isinstance(schema, str):
            return self._named.get(schema) or {"type": schema}
        return schema

    def decode(self, raw: bytes) -> Any:
        return avro_bytes.read(raw, self._schema, self._named)

    def encode(self, data: Any) -> bytes:
        stream = io.BytesIO()
        try:
            datum = self._datum(data, self._schema, ())
            whole = datum if self._whole is self._schema else {"_": datum}
            fastavro.schemaless_writer(stream, self._whole, whole)
        except ShapeError:
            raise
        except UnicodeEncodeError:
            raise ShapeError([Problem((), "a text holds half a surrogate pair", "", "")]) from None
        except RecursionError:
            raise ShapeError([Problem((), "it nests too deeply", "", "")]) from None
        except Exception:  # All else has been checked. A wrong default does not hinder reading.
            problem = "a field is left out whose default in the schema does not fit its type"
            raise ShapeError([Problem((), problem, "", "")]) from None
        return stream.getvalue()

    def _datum(self, value: Any, schema: Any, place: Place) -> Any:
        schema = self._resolved(schema)
        if isinstance(schema, list):
            return self._branch(value, schema, place)
        kind = schema["type"]
        if form := self._form(schema):
            datum = converted(form.write, value, place)
            if kind == "fixed" and len(datum) != schema["size"]:
                raise misfit(place, f"{schema['size']} bytes", value)
            return datum
        if kind == "enum":
            if value not in schema["symbols"]:
                raise misfit(place, f"one of {', '.join(schema['symbols'])}", value)
            return value
        if kind == "array":
            if not isinstance(value, list):
                raise misfit(place, "an array", value)
            return [self._datum(v, schema["items"], (*place, n)) for n, v in enumerate(value)]
        if kind == "map":
            if not isinstance(value, dict):
                raise misfit(place, "an object", value)
            return {k: self._datum(v, schema["values"], (*place, k)) for k, v in value.items()}
        types = {field["name"]: field["type"] for field in schema["fields"]}
        require_fields(value, types, _required(schema), place)
        given = {k: self._datum(v, types[k], (*place, k)) for k, v in value.items()}
        return self._with_defaults(given, schema)

    def _with_defaults(self, given: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
        missing = (field for field in record["fields"] if field["name"] not in given)
        return given | {
            field["name"]: self._default(next(iter(field[_OURS]), None), field["type"])
            for field in missing
        }

    def _default(self, stated: Any, schema: Any) -> Any:
        """A schema states bytes as Latin-1, and a union's default for its first branch."""
        if isinstance(schema, list) and stated is not None:
            schema = schema[0]
        if stated is None:
            return None
        schema = self._resolved(schema)
        kind = schema["type"]
        if kind in ("bytes", "fixed"):
            return stated.encode("latin-1")
        if kind == "array":
            return [self._default(item, schema["items"]) for item in stated]
        if kind == "map":
            return {key: self._default(item, schema["values"]) for key, item in stated.items()}
        if "fields" in schema:
            types = {field["name"]: field["type"] for field in schema["fields"]}
            given = {name: self._default(item, types[name]) for name, item in stated.items()}
            return self._with_defaults(given, schema)
        return float(stated) if kind in ("float", "double") else stated

    def _branch(self, value: Any, union: list[Any], place: Place) -> tuple[str, Any]:
        faults = []
        branches = list(map(self._resolved, union))
        # A number goes where it keeps the most digits.
        for schema in sorted(branches, key=lambda each: _INEXACT.get(each["type"], 0)):
            try:
                return schema.get("name", schema["type"]), self._datum(value, schema, place)
            except ShapeError as fault:
                faults += [fault] * (schema["type"] != "null")
        nearest = max(faults, key=lambda fault: len(fault.problems[0].place), default=None)
        raise nearest or misfit(place, "null", value)

    @staticmethod
    def _form(schema: dict[str, Any]) -> Form | None:
        return schema[_OURS].form if _OURS in schema else _PRIMITIVES.get(schema["type"])

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        return self._described(self._schema, ())

    def _described(self, schema: Any, within: tuple[str, ...]) -> dict[str, Any]:
        schema = self._resolved(schema)
        if isinstance(schema, list):
            return {"anyOf": [self._described(branch, within) for branch in schema]}
        if form := self._form(schema):
            return form.json_schema
        if schema["type"] == "enum":
            return {"type": "string", "enum": schema["symbols"]}
        if schema["type"] == "array":
            return {"type": "array", "items": self._described(schema["items"], within)}
        if schema["type"] == "map":
            values = self._described(schema["values"], within)
            return {"type": "object", "additionalProperties": values}
        if schema["name"] in within:
            return {"type": "object"}
        properties = {
            field["name"]: self._described(field["type"], (*within, schema["name"]))
            | ({"description": field["doc"]} if field.get("doc") else {})
            for field in schema["fields"]
        }
        closed = {"required": _required(schema), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}


def _required(record: dict[str, Any]) -> list[str]:
    return [
        field["name"]
        for field in record["fields"]
        if not field[_OURS] and not (isinstance(field["type"], list) and "null" in field["type"])
    ]
