"""The JSON Schema Test Suite and GitHub's webhook schemas, through a tool's contract."""

import pytest

from stepline.schemas.definitions.contract import Contract
from stepline.schemas.errors import BrokenContract
from stepline.schemas.support import exact_json
from stepline.tools.contracts.check import ContractCheck
from stepline.tools.kinds.invoker import RawReply

DIALECTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


def passes(check, value):
    try:
        check.apply(RawReply(value), {})
    except BrokenContract:
        return False
    return True


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_suite(data, tmp_path, dialect):
    suite, count, differences = data / "json-schema-suite", 0, []
    source = {"file": tmp_path / "schema.json", "folder": suite / "remotes"}
    source["folder_uri"] = "http://localhost:1234/"
    for file in sorted((suite / "tests" / dialect).rglob("*.json")):
        for group in exact_json.loads(file.read_bytes()):
            schema = group["schema"]
            if isinstance(schema, dict):
                schema = {"$schema": DIALECTS[dialect]} | schema
            source["file"].write_bytes(exact_json.dumps(schema))
            check = ContractCheck(Contract(schema=source))
            for case in group["tests"]:
                count += 1
                if passes(check, case["data"]) != case["valid"]:
                    differences.append(f"{file.name}: {case['description']}")
    print(f"{count} cases, {len(differences)} differences")
    assert count > 1000
    # Formats are checked here, whereas the suite takes them for annotations.
    assert [text for text in differences if "is only an annotation by default" not in text] == []


def test_githubs_payloads(data):
    folder = data / "github-webhooks"
    payloads = sorted(folder.glob("payloads/*/*.json"))
    assert len(payloads) == 36
    for file in payloads:
        payload = exact_json.loads(file.read_bytes())
        schema = folder / "schemas" / file.parent.name / f"{payload['action']}.schema.json"
        check = ContractCheck(Contract(schema={"file": schema, "folder": folder / "schemas"}))
        check.apply(RawReply(payload), {})
        payload["sender"]["id"] = "text"  # Its schema is in another file.
        assert not passes(check, payload)
