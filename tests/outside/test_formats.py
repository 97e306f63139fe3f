import csv
import json
from datetime import date
from pathlib import Path

import jsonschema
import pytest

from stepline import load_app
from stepline.operators.asyncapi import document
from tests.formats.conftest import registry  # noqa: F401
from tests.formats.test_asyncapi import described
from tests.formats.test_market_watch import FOLDER, watch


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("registry")
async def test_the_market_watch_on_real_prices_as_avro(data, stage, world):
    rows = csv.DictReader((data / "market/oil/wti-daily.csv").read_text().splitlines())
    await watch(stage, world, [(date.fromisoformat(r["Date"]), float(r["Price"])) for r in rows])


async def test_asyncapi_documents_pass_the_official_schema(setting, tmp_path, monkeypatch):
    official = json.loads(Path(setting("STEPLINE_TEST_ASYNCAPI_SCHEMA")).read_bytes())
    monkeypatch.setenv("MODEL_URL", "http://127.0.0.1")
    whole = await described(tmp_path)
    for each in (whole, document(load_app(FOLDER / "registry.yaml"), "Market watch")):
        jsonschema.Draft7Validator(official).validate(each)
    whole["components"]["schemas"]["watch.note"]["type"] = "thing"
    assert not jsonschema.Draft7Validator(official).is_valid(whole)
