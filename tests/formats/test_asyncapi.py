import json

import jsonpointer

from stepline.schemas.support import Shape
from tests.support.stage import ROOT, run_cli

APP = f"""
agents:
  watch:
    topics: [prices]
    value_schema: {ROOT}/examples/market_watch/price.avsc
    handler: tests.support.handlers:echo
    tools: [note]
    publish: {{topic: alerts, schema: {ROOT}/examples/market_watch/alert.proto}}
  digest:
    topics: [alerts]
    schedule: 0 8 * * *
    event_schema: stepline.schemas.wire.messages:DeadLetter
    handler: tests.support.handlers:echo
tools:
  note:
    publish: {{topic: notes, cloudevent: {{source: /watch, type: note}}}}
    parameters: {{type: object, properties: {{text: {{type: string, nullable: true}}}}}}
webhooks:
  hook: {{topic: prices, verify: {{bearer: a-long-enough-token}}}}
streams:
  oil: {{topic: prices, url: "https://example.org/oil"}}
"""


async def described(folder):
    (folder / "app.yaml").write_text(APP)
    code, output, errors = await run_cli(
        "asyncapi", "app.yaml", cwd=folder, STEPLINE_KAFKA="k:9092"
    )
    assert code == 0, errors
    return json.loads(output)


def references(node):
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        yield from references(child)


async def test_it_has_all_that_the_app_reads_and_writes(tmp_path):
    document = await described(tmp_path)
    used = {
        (o["action"], o["channel"]["$ref"].split("/")[-1]) for o in document["operations"].values()
    }
    assert {topic for action, topic in used if action == "receive"} == {
        "prices",
        "alerts",
        "digest.ticks",
    }
    written = {"alerts", "notes", "prices", "prices.gaps", "watch.outcomes", "digest.dead-letters"}
    assert written < {topic for action, topic in used if action == "send"}
    for reference in references(document):
        jsonpointer.resolve_pointer(document, reference.removeprefix("#"))
    alert = document["channels"]["alerts"]["messages"]["watch.output.send"]["payload"]
    assert ("protobuf" in alert["schemaFormat"], "message Alert" in alert["schema"]) == (True, True)
    note = document["components"]["schemas"]["watch.note"]
    assert Shape(note).parse({"text": None}) == {"text": None}
