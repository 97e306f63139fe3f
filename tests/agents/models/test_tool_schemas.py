import jsonschema
import pytest

from stepline import SteplineError
from tests.agents.models.stand_ins import ROUTES, serve
from tests.support.apps import converse, read_tool

TEXT = {"type": "string"}
CARD = {"required": ["kind", "card"], "properties": {"kind": {"const": "card"}, "card": TEXT}}
BANK = {"required": ["kind", "iban"], "properties": {"kind": {"const": "bank"}, "iban": TEXT}}
PAYMENT = {"kind": "bank", "iban": "NO93"}
AWKWARD = {
    "oneOf": ({"oneOf": [CARD, BANK]}, PAYMENT),
    "nested": (
        {"allOf": [{"anyOf": [CARD, {"$ref": "#/$defs/b"}]}], "$defs": {"b": BANK}},
        PAYMENT,
    ),
    "reference": ({"$ref": "#/$defs/b", "$defs": {"b": BANK}}, PAYMENT),
    "moved target": (
        {"allOf": [BANK, {"properties": {"other": {"$ref": "#/allOf/0/properties/iban"}}}]},
        PAYMENT | {"other": "NO94"},
    ),
    "no type": (BANK, PAYMENT),
    "array": ({"type": "object", "properties": {"tags": {"type": "array"}}}, {"tags": ["a"]}),
}


@pytest.mark.parametrize("route", ["responses", "anthropic", "gemini", "bedrock"])
@pytest.mark.parametrize("case", AWKWARD)
async def test_a_schema_that_a_provider_would_refuse_is_adapted(world, route, case):
    schema, arguments = AWKWARD[case]
    provider, model = serve(world, route, {"pay": arguments}, "Done.")
    world.routes["pay"] = {}
    result = await converse(world, {"pay": read_tool(world, "pay", parameters=schema)}, model=model)
    assert (result.output, provider.refusals, len(world.at("pay"))) == ("Done.", [], 1)
    (shown,) = provider.seen[0].schemas
    jsonschema.validate(arguments, shown)
    assert arguments.keys() <= shown["properties"].keys()


async def test_the_tools_own_schema_still_decides(world):
    _, model = serve(world, "anthropic", {"pay": {"kind": "card", "iban": "NO93"}}, "Sorry.")
    tools = {"pay": read_tool(world, "pay", parameters={"oneOf": [CARD, BANK]})}
    await converse(world, tools, model=model)
    assert b"invalid_arguments" in world.received[-1].body
    assert not world.at("pay")


@pytest.mark.parametrize("route", ROUTES)
async def test_odd_names_are_changed_for_the_model_and_changed_back_for_the_tool(world, route):
    names = ["$filter", "ids[]", "größe", "page size", "page_size"]
    schema = {"type": "object", "required": names, "properties": dict.fromkeys(names, TEXT)}
    tools = {"find": read_tool(world, "find", parameters=schema)}
    world.routes["find"] = {}
    provider, model = serve(world, route, "Done.")
    await converse(world, tools, model=model)
    shown = provider.seen[0].schemas[0]["required"]
    provider.script.insert(0, {"find": dict(zip(shown, names, strict=True))})
    await converse(world, tools, model=model)
    assert dict(world.at("find")[0].query) == {name: name for name in names}


async def test_a_tool_that_cannot_be_adapted_is_refused_by_name(world):
    with pytest.raises(SteplineError, match=r"the tool 'find'.*type array"):
        await converse(world, {"find": read_tool(world, "find", parameters={"type": "array"})})
    with pytest.raises(SteplineError, match="Gemini refuses the tool '3ds'"):
        await converse(world, {"3ds": read_tool(world, "3ds")}, model=ROUTES["gemini"][1])
