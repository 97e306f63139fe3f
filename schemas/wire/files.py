"""A file on its way to a model, and its form in JSON."""

import base64
import mimetypes
import re
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

from stepline.schemas.errors import StepFailed
from stepline.schemas.support import exact_json, secrets

MAX_FILE_BYTES = 10 * 1024 * 1024
PDF = "application/pdf"
# A model is shown these as they are. Servers and senders mislabel files, so the bytes decide.
SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    PDF: re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-"),
}
TOO_LARGE, UNSUPPORTED = "file_too_large", "unsupported_file"
_MARK = "$file"


class File(BaseModel):
    """An image, a PDF or a text file. A tool or a step can return one, and `task.ask` takes them.

    As JSON it is `{"$file": "data:...", "name": "..."}`, which `File.model_validate` reads back.
    """

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, defer_build=True)

    data: bytes = Field(repr=False)
    """The file's bytes."""
    name: str = ""
    """The file's name, which the model is shown."""
    media_type: str = ""
    """The file's type, such as `image/png`."""

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {_MARK: given}
        if isinstance(given, dict) and _MARK in given:
            found = _read_data_uri(given[_MARK])
            given = found | {"name": given.get("name") or found["name"]}
        if isinstance(given, dict) and isinstance(given.get("data"), bytes):
            return given | {"media_type": _media_type(given)}
        return given

    @model_serializer
    def _as_json(self) -> dict[str, str]:
        return {_MARK: self.data_uri, "name": self.name}

    @cached_property
    def base64(self) -> str:
        """The bytes as base64 text."""
        return base64.b64encode(self.data).decode()

    @property
    def data_uri(self) -> str:
        """The file as a `data:` URI."""
        return f"data:{self.media_type};base64,{self.base64}"


def _read_data_uri(uri: Any) -> dict[str, Any]:
    header, comma, payload = str(uri).partition(",")
    if not (comma and header.lower().startswith("data:")):
        raise ValueError("expected a data: URI")
    media_type, *parameters = header[5:].split(";")
    data = unquote_to_bytes(payload)
    if "base64" in map(str.lower, parameters):
        # Mail wraps its lines, and mail APIs use the URL-safe alphabet without padding.
        digits = b"".join(data.split()).rstrip(b"=")
        data = base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    name = next((part[5:] for part in parameters if part.startswith("name=")), "")
    return {"data": data, "media_type": media_type or "text/plain", "name": unquote(name)}


def _media_type(given: dict[str, Any]) -> str:
    for media_type, signature in SIGNATURES.items():
        if signature.match(given["data"]):
            return media_type
    unknown = "application/octet-stream"
    stated = re.match(r"[\w.+-]+/[\w.+-]+", str(given.get("media_type")).strip().lower())
    if stated and stated[0] != unknown:
        return stated[0]
    return mimetypes.guess_type(str(given.get("name")))[0] or unknown


def is_file(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get(_MARK)).startswith("data:")


def may_be_in(value: Any) -> bool:
    """Much quicker than a walk."""
    return b'"$file"' in exact_json.dumps(value)


def replace_files(value: Any, change: Callable[[Any], Any], uris: Container[str] = ()) -> Any:
    """JSON data with `change` applied to each file in it, and to each of these `data:` URIs."""
    if is_file(value) or (isinstance(value, str) and value in uris):
        return change(value)
    if isinstance(value, dict):
        return {key: replace_files(item, change, uris) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_files(item, change, uris) for item in value]
    return value


def opened(source: Any) -> File:
    """The file that a `data:` URI or its JSON form stands for. Raises StepFailed."""
    try:
        file = File.model_validate(source)
    except ValueError:
        reason = "A file cannot be read: its data: URI is damaged or cut short."
        raise StepFailed(reason, cause=UNSUPPORTED) from None
    if len(file.data) > MAX_FILE_BYTES:
        raise too_large(file.name)
    return file


def masked(value: Any) -> Any:
    """JSON data with secrets masked in its text files."""

    def mask(source: Any) -> Any:
        try:
            file = File.model_validate(source)
        except ValueError:
            return source
        if file.media_type in SIGNATURES:
            return source
        data = secrets.mask_bytes(file.data)
        return File(data=data, name=file.name, media_type=file.media_type).model_dump()

    return replace_files(value, mask) if may_be_in(value) else value


def too_large(name: str) -> StepFailed:
    return StepFailed(
        f"{describe(name)} is larger than {MAX_FILE_BYTES // 2**20} MiB. Send a smaller one.",
        cause=TOO_LARGE,
    )


def describe(name: str) -> str:
    return f"The file {name[:100]!r}" if name else "A file"
