"""Shares a read's checked result among tasks of the same user and tenant, for a short time."""

from stepline.schemas.support import exact_json, expressions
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
    stored = await journal.store.get(_name(call, tool))
    if stored is None:
        return None
    return Result(**exact_json.load_stored(stored), cached=True)


async def put(call: Call, tool: ReadyTool, result: Result) -> None:
    if seconds := tool.definition.cache:
        store, name = call.run.journal.store, _name(call, tool)
        await store.swap(
            name, await store.get(name), exact_json.dumps(result.given()), int(seconds * 1000) or 1
        )
