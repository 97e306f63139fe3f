"""Journals the defaults that pydantic makes up, such as a new UUID, for every run to share."""

import contextlib
from typing import Any

from stepline.schemas.errors import JsonError
from stepline.schemas.support import python_values
from stepline.state.journal.entries import Note
from stepline.state.runs import Run


async def fix(run: Run, path: str, value: Any) -> None:
    if fields := list(python_values.made_up(value)):
        made = {place: getattr(model, name) for place, model, name in fields}
        with contextlib.suppress(JsonError):
            kept = (await run.note(Note(path=path, value=made))).value
            for place, model, name in fields:
                with contextlib.suppress(KeyError, ValueError):  # A deploy has changed the field.
                    kind = type(model).model_fields[name].annotation
                    vars(model)[name] = python_values.rebuilt(kind, kept[place])
