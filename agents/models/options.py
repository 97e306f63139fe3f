"""Adds a model's `options` to the body of its request."""

from typing import Any

from stepline.schemas import exact_json

# Groups of settings, of which Stepline fills some and the user others.
_GROUPS = ("text", "generationConfig", "inferenceConfig", "toolConfig")


def with_options(body: dict[str, Any], options: dict[str, Any]) -> bytes:
    merged = body | options
    for name in options.keys() & body.keys():
        if name in _GROUPS and isinstance(options[name], dict):
            merged[name] = _without_nulls(body[name] | options[name])
        elif name == "include" and isinstance(options[name], list):
            merged[name] = list(dict.fromkeys([*body[name], *options[name]]))
    return exact_json.dumps(_without_nulls(merged))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
