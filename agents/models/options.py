"""Adds a model's `options` to the body of its request."""

from typing import Any

from stepline.schemas.support import exact_json

# Groups of settings, of which Stepline fills some and the user others.
_GROUPS = ("text", "generationConfig", "inferenceConfig", "toolConfig")


def with_options(body: dict[str, Any], options: dict[str, Any]) -> bytes:
    exact_json.dumps(options)  # Raises for NaN.
    return exact_json.dumps_finite(_merged(body, options))


def _merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    merged = ours | theirs
    for name in theirs.keys() & ours.keys():
        if name in _GROUPS and isinstance(theirs[name], dict):
            merged[name] = _merged(ours[name], theirs[name])
        elif name in ("include", "tools") and isinstance(theirs[name], list):
            merged[name] = [*ours[name], *(item for item in theirs[name] if item not in ours[name])]
    return {name: value for name, value in merged.items() if value is not None}
