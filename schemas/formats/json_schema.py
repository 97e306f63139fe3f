"""JSON that a JSON Schema describes."""

from typing import Any
from urllib.parse import urljoin

from stepline.schemas.support import Shape, exact_json, json_schemas, shapes
from stepline.schemas.support.json_schemas import SchemaFile

from .codec import Codec, Source

_BASE = "registry://local/"


class _Registered(SchemaFile):
    """Its references lead to the schemas that came with it."""

    def __init__(self, source: Source, *, checks_formats: bool) -> None:
        def parsed(each: Source) -> Any:
            schema = exact_json.loads(each.text)
            return schema if checks_formats else json_schemas.rewrite(schema, _without_format)

        self.schema, self.base_uri = parsed(source), _BASE
        self._named = {name: parsed(each) for name, each in source.all_references().items()}

    def retrieve(self, uri: str) -> Any:
        for name, schema in self._named.items():
            if uri == urljoin(_BASE, name) or uri.endswith(f"/{name.removeprefix('./')}"):
                return schema
        raise ValueError("the schema lists no reference of this name; none is fetched")


def _without_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword != "format"}


class Json(Codec):
    content_type = "application/json"

    def __init__(self, source: Source) -> None:
        self.source = source
        shapes.check_schema(stated := _Registered(source, checks_formats=True))
        self._written = Shape(stated)
        # Serialisers do not check formats, so their records must not fail for one here.
        self._read = Shape(_Registered(source, checks_formats=False))

    @property
    def json_schema(self) -> dict[str, Any]:
        return self._written.schema

    def decode(self, raw: bytes) -> Any:
        return self._read.parse(exact_json.loads(raw))

    def encode(self, data: Any) -> bytes:
        return exact_json.dumps(self._written.parse(data))
