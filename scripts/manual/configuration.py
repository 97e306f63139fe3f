"""A section for each definition, with a row for each of its keys."""

from collections.abc import Iterator
from typing import Any, get_type_hints

from stepline.schemas import publication
from stepline.schemas.definitions import Agent, App, Contract, Model, Tool, parts, tool
from stepline.schemas.definitions.rehearsal import Rehearsal

from . import values
from .markdown import blocks, described, link, listed, table

Definition = type[parts.Definition]
_CHAPTERS: tuple[Definition, ...] = (App, Agent, Model, Tool, Contract, Rehearsal)
# Validators give these keys a form or a default that their fields do not show.
_KINDS = {
    (Agent, "start"): "`earliest`, `latest` or time",
    (Model, "provider"): "object",
    (Tool, "parameters"): "JSON Schema",
}
_DEFAULTS: dict[tuple[Definition, str], str] = {(Tool, "approval"): "`always`"}


def _hints(definition: Definition) -> dict[str, Any]:
    return get_type_hints(definition, include_extras=True)


def headings() -> dict[Definition, str]:
    """In the page's order. A block is named after the first key that takes it."""
    found: dict[Definition, str] = {}

    def visit(definition: Definition, heading: str) -> None:
        found[definition] = heading
        hints = _hints(definition)
        for name, field in definition.model_fields.items():
            for part in values.walk(hints[name]):
                is_block = isinstance(part, type) and issubclass(part, parts.Definition)
                if is_block and part not in (*found, *_CHAPTERS):
                    visit(part, f"{heading.lower()}.{field.alias or name}")

    for chapter in _CHAPTERS:
        visit(chapter, chapter.__name__)
    return found


def _with_short_forms(kinds: list[str], definition: Definition, name: str) -> list[str]:
    form = publication.OTHER_FORMS.get((definition.__name__, name), {})
    if form.get("type") == "string":
        return [kinds[0].removeprefix("list of "), "a list of them"]
    words = [form["const"]] if "const" in form else form.get("enum", [])
    return [*kinds, *(f"`{word}`" for word in words), *filter(None, [form.get("type")])]


def _restrictions(name: str) -> str:
    """Which tools may have a key."""
    effect = "writes" if name in tool._KEYS_OF_WRITES else "reads" * (name in tool._KEYS_OF_READS)
    never = tool._KEYS_OF_WRITES if effect == "reads" else ()
    if kinds := [f"`{k}`" for k in tool._KEYS_OF_SOME_KINDS.get(name, ()) if k not in never]:
        return f" Only for {effect or 'tools'} with {listed(kinds, 'or')}."
    return f" Only for {effect}." if effect else ""


def _rows(definition: Definition, links: dict[Definition, str]) -> Iterator[list[str]]:
    hints, meanings = _hints(definition), publication.attribute_docstrings(definition)
    for name, field in definition.model_fields.items():
        meaning = described(meanings.get(name), f"{definition.__name__}.{name}")
        meaning += _restrictions(name) if definition is Tool else ""
        for variables in filter(None, map(values.rule_variables, values.walk(hints[name]))):
            meaning += f" *Variables: {', '.join(f'`{v}`' for v in variables)}.*"
        kinds = _with_short_forms(values.kinds(hints[name], links), definition, name)
        yield [
            f"`{field.alias or name}`",
            _KINDS.get((definition, name), listed(kinds, "or") + values.bounds(field)),
            _DEFAULTS.get((definition, name), values.default(name, field)),
            meaning,
        ]


def generate() -> str:
    found = headings()
    links = {definition: link(heading) for definition, heading in found.items()}
    return blocks(
        block
        for definition, heading in found.items()
        for block in (
            f"{'##' if definition in _CHAPTERS else '###'} {heading}",
            described(definition.__doc__, definition.__name__),
            table(["Key", "Type", "Default", "Meaning"], _rows(definition, links)),
        )
    )
