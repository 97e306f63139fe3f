"""Shares a read's checked result among tasks of the same user and tenant, for a short time."""

import contextlib

from stepline.schemas.errors import Erased, UnusableJournal
from stepline.schemas.support import exact_json, expressions
from stepline.state.journal import sharing
from stepline.state.journal.entries import Result
from stepline.tools.calls import Call, ReadyTool


def _name(call: Call, tool: ReadyTool) -> str:
    definition = tool.definition
    rules = [rule.holds for edition in tool.contract.editions for rule in edition.rules]
    if definition.records and definition.records.expected:
        rules.append(definition.records.expected)
    # A result has passed its rules only for the values that they saw.
    read = {name for rule in rules for name in expressions.variables_of(rule)} - {"now"}
    seen = {name: value for name, value in call.variables().items() if name in read}
    fields = [edition.fields for edition in tool.contract.editions]
    identity = call.event.identity.to_json()
    parts = (call.name, definition.http, fields, call.arguments, identity, seen)
    return "cache:" + exact_json.digest(*parts)[:32]


async def get(call: Call, tool: ReadyTool) -> Result | None:
    journal = call.run.journal
    if not tool.definition.cache or journal.has_written:
        return None
    with contextlib.suppress(Erased, UnusableJournal):
        if stored := await sharing.get(journal, _name(call, tool)):
            return Result(**exact_json.load_stored(stored), cached=True)
    return None


async def put(call: Call, tool: ReadyTool, result: Result) -> None:
    if seconds := tool.definition.cache:
        journal, name, new = call.run.journal, _name(call, tool), exact_json.dumps(result.given())
        with contextlib.suppress(Erased, UnusableJournal):
            old = await sharing.get(journal, name)
            await sharing.swap(journal, name, old, new, int(seconds * 1000) or 1)
