"""Typical mistakes each get a short message that names the fix."""

import json

import pytest

from stepline.producers.kafka import topics
from tests.support.apps import model_app, read_tool
from tests.support.world import says, status


def agent(definition):
    return definition["agents"]["a"]


MISTAKES = {
    "wrong Kafka address": ("run", {"STEPLINE_KAFKA": "127.0.0.1:1"}, None, "Check STEPLINE_KAFKA"),
    "wrong Redis address": (
        "run",
        {"STEPLINE_REDIS": "redis://127.0.0.1:1"},
        None,
        "Check STEPLINE_REDIS",
    ),
    "no address": ("run", {"STEPLINE_KAFKA": ""}, None, "run `stepline dev`"),
    "unknown protocol": ("run", {"STEPLINE_KAFKA_PROTOCOL": "TLS"}, None, "one of: PLAINTEXT, SSL"),
    "missing topic": ("run", {}, lambda d: agent(d).update(topics=["nowhere"]), "--create"),
    "misspelt key": (
        "run",
        {},
        lambda d: agent(d).update(instruction="x"),
        "did you mean 'instructions'",
    ),
    "unset variable": (
        "run",
        {},
        lambda d: agent(d).update(instructions="${UNSET}"),
        "UNSET is not set",
    ),
    "undefined tool": ("run", {}, lambda d: agent(d).update(tools=["cmr"]), "defined: crm"),
    "unlisted host": ("run", {}, lambda d: d.update(allowed_hosts=[]), "add it to allowed_hosts"),
    "no API key": (
        "run",
        {"OPENAI_API_KEY": ""},
        lambda d: agent(d).update(model="openai:m"),
        "Set OPENAI_API_KEY",
    ),
    "bad API key": (
        "doctor",
        {},
        lambda d: agent(d)["model"].update(api_key="wrong"),
        "refuses the API key",
    ),
    "tool's server down": (
        "doctor",
        {},
        lambda d: d["tools"]["crm"].update(http="GET http://127.0.0.1:1"),
        "Check its address",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
async def test_a_mistake(stage, world, mistake):
    command, environment, change, fix = MISTAKES[mistake]
    world.routes["model"] = lambda r: status(401) if "authorization" in r.headers else says("OK")
    await stage.create_topic()
    definition = stage.bound(model_app(world, {"crm": read_tool(world, "crm")}))
    if change:
        change(definition)
    (stage.folder / "app.json").write_text(json.dumps(definition))
    code, output, errors = await stage.cli(command, "app.json", **environment)
    (line,) = [line for line in (output + errors).splitlines() if fix in line]
    assert (code, len(line) < 300) == (1, True)


async def test_the_doctor_finds_a_retention_that_would_undo_a_recovery(stage, world):
    world.routes["model"] = says("OK")
    await stage.create_topic()
    await topics.create_missing(
        stage.admin, {f"{stage.namespace}.a.journals": {"retention.ms": "3600000"}}, 1
    )
    code, output, _ = await stage.cli("doctor", stage.app_file(model_app(world)))
    assert (code, "Set its retention.ms to 604800000" in output) == (1, True)
