"""Writes the argument `body` of a generated tool in the media type that its document asks for."""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote_plus

import httpx

from stepline.schemas.definitions.openapi.operations import (
    FORM,
    MULTIPART,
    Body,
    Parameter,
    is_json,
)
from stepline.schemas.errors import StepFailed
from stepline.schemas.support import exact_json
from stepline.schemas.support.templates import as_text
from stepline.schemas.wire import File, files

from . import styles

Part = tuple[str, tuple[str | None, bytes, str | None]]


def encode(body: Body, value: Any) -> tuple[str, bytes]:
    """The content type and the bytes. Raises ValueError."""
    if is_json(body.media_type):
        return body.media_type, exact_json.dumps(value)
    if body.media_type not in (FORM, MULTIPART):
        file = _file(value)
        return file.media_type if "*" in body.media_type else body.media_type, file.data
    if not isinstance(value, dict):
        raise ValueError("at /body: a form takes names and values")
    if body.media_type == FORM:
        fields = [_in_form(body, name, item) for name, item in value.items()]
        for name, count in Counter(name for own in fields for name in dict(own)).items():
            if count > 1:
                raise ValueError(f"at /body: two fields would both be sent as '{name}'")
        return FORM, "&".join("=".join(pair) for own in fields for pair in own).encode()
    parts = [part for name, item in value.items() for part in _parts(body, name, item)]
    # A server may compare a repeat with the first attempt byte by byte.
    boundary = exact_json.digest(value)[:32]
    headers = {"content-type": f"{MULTIPART}; boundary={boundary}"}
    content = httpx.Request("POST", "/", headers=headers, files=parts).read()
    return headers["content-type"], content or f"--{boundary}--\r\n".encode()


def _file(value: Any) -> File:
    try:
        return (
            files.opened(value) if isinstance(value, dict) else File(data=as_text(value).encode())
        )
    except StepFailed as error:
        raise ValueError(str(error)) from None


def _in_form(body: Body, name: str, value: Any) -> list[tuple[str, str]]:
    rule = body.encoding.get(name) or {}
    if rule.keys() & {"style", "explode"}:
        style = rule.get("style", "form")
        parameter = Parameter(name, "body", style, rule.get("explode", style == "form"))
        return styles.pairs(parameter, value, quote_plus)
    if is_json(rule.get("contentType", "")):
        return styles.pairs(Parameter(name, "body", "json", explode=False), value, quote_plus)
    return [(quote_plus(key), quote_plus(text)) for key, text in styles.bracketed({name: value})]


def _parts(body: Body, name: str, value: Any) -> Iterator[Part]:
    stated = (body.encoding.get(name) or {}).get("contentType", "")
    stated = "" if "," in stated or "*" in stated else stated
    is_file = name in body.file_fields
    is_many = isinstance(value, list) and (is_file or not is_json(stated))
    for item in value if is_many else [value]:
        if item is None:
            continue
        if is_file or files.is_file(item):
            file = _file(item)
            yield name, (file.name or name, file.data, stated or file.media_type)
        elif isinstance(item, dict | list) or is_json(stated):
            yield name, (None, exact_json.dumps(item), stated or "application/json")
        else:
            yield name, (None, as_text(item).encode(), stated or None)
