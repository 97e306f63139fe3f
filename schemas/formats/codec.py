"""What the three formats have in common."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stepline.schemas.errors import Problem, ShapeError
from stepline.schemas.support.shapes import json_type

Kind = Literal["AVRO", "PROTOBUF", "JSON"]
Place = Sequence[str | int]


@dataclass(frozen=True)
class Source:
    """A schema's text, with the schemas that it refers to by name, as a registry keeps it."""

    kind: Kind
    text: str
    references: dict[str, "Source"] = field(default_factory=dict)

    def all_references(self) -> dict[str, "Source"]:
        """Each comes after those that it needs."""
        found: dict[str, Source] = {}
        for name, source in self.references.items():
            found |= source.all_references() | {name: source}
        return found


class Codec:
    source: Source
    content_type: str
    #: What follows the schema's ID in a framed record, before the data.
    selector = b""
    #: Which of its messages, if a schema has several.
    message_name = ""

    @property
    def json_schema(self) -> dict[str, Any]:
        """Of the data, for a model to follow and for typing a table's cells."""
        raise NotImplementedError

    def decode(self, raw: bytes) -> Any:
        """Raises ValueError."""
        raise NotImplementedError

    def encode(self, data: Any) -> bytes:
        """Raises ShapeError."""
        raise NotImplementedError

    def selected(self, framed: bytes) -> tuple["Codec", int]:
        """The codec that a record's selector names, and that selector's length."""
        return self, 0

    def named(self, message: str) -> "Codec":
        raise ValueError(f"only a Protobuf schema has messages; remove '#{message}'")


def misfit(place: Place, expected: object, value: Any) -> ShapeError:
    actual = json_type(value)
    return ShapeError([Problem(place, f"expected {expected}, got {actual}", str(expected), actual)])


def converted(convert: Callable[[Any], Any], value: Any, place: Place) -> Any:
    try:
        return convert(value)
    except ValueError as expected:
        raise ShapeError([Problem(place, f"expected {expected}", str(expected), "")]) from None


def require_fields(value: Any, known: Iterable[str], required: Iterable[str], place: Place) -> None:
    """A field that the schema lacks is refused, since it would be dropped in silence."""
    if not isinstance(value, dict):
        raise misfit(place, "an object", value)
    faults = dict.fromkeys(sorted(value.keys() - known), "the schema has no such field")
    faults |= {name: "the schema requires it" for name in required if name not in value}
    if faults:
        raise ShapeError([Problem([*place, name], why, "", "") for name, why in faults.items()])
