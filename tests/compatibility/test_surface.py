import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from stepline.schemas import publication
from tests.compatibility import surface
from tests.support.stage import ROOT


def beyond(first, second):
    missing = {name: parts - second.get(name, set()) for name, parts in first.items()}
    return {name: parts for name, parts in missing.items() if parts or name not in second}


def test_nothing_public_has_gone_or_moved():
    assert beyond(surface.pinned(), surface.present()) == {}


def test_what_is_new_has_been_pinned_on_purpose():
    assert beyond(surface.present(), surface.pinned()) == {}, surface.__doc__


def test_the_published_schemas_are_current():
    for path, text in publication.documents().items():
        assert path.read_text() == text, publication.__doc__
        jsonschema.Draft202012Validator.check_schema(json.loads(text))


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("*/*/app.yaml")), ids=lambda file: file.parent.name
)
def test_the_apps_schema_accepts_each_example_and_no_misspelt_key(file):
    schema = json.loads((publication.FOLDER / "app.json").read_text())
    validator, app = jsonschema.Draft202012Validator(schema), YAML(typ="safe").load(file)
    validator.validate(app)
    next(iter(app["agents"].values()))["topic"] = "t"
    assert not validator.is_valid(app)
