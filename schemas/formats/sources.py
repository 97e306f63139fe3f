"""Makes a codec of a schema's text or file. A format's library is imported when it is needed."""

from pathlib import Path
from typing import Any

from stepline.schemas.support import exact_json, extras, shapes
from stepline.schemas.support.json_schemas import SchemaFile

from .codec import Codec, Source


def compiled(source: Source) -> Codec:
    """Raises ValueError, or DefinitionError if an extra is missing."""
    if source.kind == "AVRO":
        extras.require("fastavro", "avro", "Avro")
        from .avro import Avro

        return Avro(source)
    if source.kind == "PROTOBUF":
        _require_protobuf()
        from .protobuf import Protobuf

        return Protobuf(source)
    from .json_schema import Json

    return Json(source)


def from_file(reference: str | Path, folder: str | Path = ".") -> Codec:
    """`FILE.proto#Message` names another message than the first."""
    name, _, message = str(reference).partition("#")
    path = Path(folder, name).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        codec = compiled(_source_in(path))
        return codec.named(message) if message else codec
    except UnicodeDecodeError:
        raise ValueError(
            f"{path.name}, or a file that it imports, is not UTF-8; save it so"
        ) from None
    except ValueError as error:
        raise ValueError(
            str(error) if path.name in str(error) else f"{path.name}: {error}"
        ) from None


def _source_in(path: Path) -> Source:
    if path.suffix.lower() == ".avsc":
        return Source("AVRO", path.read_text(encoding="utf-8-sig"))
    if path.suffix.lower() == ".proto":
        _require_protobuf()
        from . import protoc

        return protoc.source_of(path)
    shapes.check_schema(file := SchemaFile(path))
    used = {name: _text_of(schema) for name, schema in file.used.items()}
    references = {name: Source("JSON", text) for name, text in used.items()}
    return Source("JSON", _text_of(file.schema), references)


def _text_of(schema: Any) -> str:
    """Without its dialect, a registry takes it for draft 7, or for no JSON Schema at all."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return exact_json.dumps(dialect | schema if isinstance(schema, dict) else schema).decode()


def _require_protobuf() -> None:
    for module in ("grpc_tools", "google.type"):
        extras.require(module, "protobuf", "Protobuf")
