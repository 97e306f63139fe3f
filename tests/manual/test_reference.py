import json
import re

import click
import jsonschema
import pytest
from ruamel.yaml import YAML

from scripts.manual import commands, configuration, reference
from scripts.manual.markdown import ManualError
from stepline.agents.models.logins import KEY_VARIABLES
from stepline.operators.cli import stepline
from stepline.operators.processes import SOCKET_VARIABLE
from stepline.schemas import publication
from stepline.schemas.definitions.parts import Definition, OneOf
from tests.manual.pages import text_of
from tests.support.stage import ROOT


def test_everything_is_described_and_the_generated_files_are_current():
    assert list(reference.stale()) == [], "Run scripts/docs."


def test_every_definition_has_a_section():
    def family(base):
        return {base}.union(*map(family, base.__subclasses__()))

    shown = {base for definition in configuration.headings() for base in definition.__mro__}
    ours = {d for d in family(Definition) if d.__module__.startswith("stepline.schemas.")}
    assert {d.__name__ for d in ours - shown - {OneOf}} == {"FunctionTool"}


def test_every_environment_variable_is_listed():
    layers = ("agents", "consumers", "operators", "producers", "schemas", "state", "tools")
    source = "".join(file.read_text() for layer in layers for file in (ROOT / layer).rglob("*.py"))
    read = set(re.findall(r'"((?:STEPLINE|OTEL|AWS|AZURE|GOOGLE)_[A-Z_]+)"', source))
    read -= {SOCKET_VARIABLE, "AWS_MSK_IAM"}
    read |= {name for names in KEY_VARIABLES.values() for name in names}
    logins = re.findall(r'\.(?:setting|required)\("([A-Z_]+)"\)', source)
    read |= {f"STEPLINE_KAFKA_{name}" for name in logins}
    assert read - set(re.findall(r"`(\w+)`", text_of("configuration"))) == set()


@pytest.mark.parametrize(
    ("parameter", "problem"),
    [(click.Option(["--bare"]), "--bare has no description"), (click.Argument(["x"]), "what X is")],
)
def test_a_parameter_without_a_description_is_refused(monkeypatch, parameter, problem):
    command = click.Command("new", params=[parameter], help="Do something.")
    monkeypatch.setitem(stepline.commands, "new", command)
    with pytest.raises(ManualError, match=problem):
        commands.generate()


def test_keyword_only_arguments_are_shown_as_such():
    assert "self, prompt: str, *, data" in text_of("python")


def test_the_apps_schema_explains_every_key_and_accepts_the_templates():
    schema = json.loads((publication.FOLDER / "app.json").read_text())
    for block in (schema, *schema["$defs"].values()):
        for name, key in block.get("anyOf", [block])[0]["properties"].items():
            assert key["description"], name
    for file in ROOT.glob("operators/starter/*/app.yaml"):
        jsonschema.validate(YAML(typ="safe").load(file), schema)
