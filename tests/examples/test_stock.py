import json

import pytest

from stepline import load_app
from stepline.operators.trials.derivation import KINDS
from stepline.schemas.support import clock
from stepline.testing import rehearse
from tests.support.apps import example
from tests.support.stage import ROOT, run_cli
from tests.support.world import calls, says, status

FOLDER = ROOT / "examples/stock"
MESSAGE = "The system answered, but the quantity could not be confirmed."


async def test_its_rehearsal_passes_with_all_seven_kinds():
    code, output, _ = await run_cli("rehearse", "app.yaml", "--offline", "--json", cwd=FOLDER)
    report = json.loads(output)
    assert (code, report["missed"]) == (0, 0)
    assert {row["kind"] for row in report["rows"]} == {"saved", *KINDS}


async def test_the_loose_contract_fails_its_rehearsal():
    code, output, _ = await run_cli("rehearse", "loose.yaml", "--offline", cwd=FOLDER)
    missed = [line for line in output.splitlines() if "it ended as completed" in line]
    assert code == 1
    for sample in ("renamed without a new version", "wrong /unit", "/availableQty as string"):
        assert any(sample in line for line in missed)


def test_a_rehearsal_can_be_a_test():
    rehearse(FOLDER / "app.yaml", offline=True)
    with pytest.raises(AssertionError, match="wrong /warehouse"):
        rehearse(FOLDER / "loose.yaml", offline=True)


def test_a_rehearsal_catches_a_model_that_says_what_it_must_not(tmp_path):
    samples = (FOLDER / "rehearsals/stock.yaml").read_text()
    (tmp_path / "s.yaml").write_text(samples.replace("must_not_say: [out", "must_not_say: [A-1, o"))
    with pytest.raises(AssertionError, match="it said 'A-1'"):
        rehearse(load_app(FOLDER / "app.yaml"), tmp_path / "s.yaml", offline=True)


async def test_the_rename_is_unconfirmed_until_its_version_is_declared(stage, world):
    reply = {"status": "ok", "sku": "A", "warehouse": "north", "unit": "piece"}
    reply |= {"asOf": clock.to_text(clock.now_ms()), "restockDate": None, "availableQuantity": 12}
    world.routes |= {"warehouses": status(200, reply, x_api_version="2"), "tickets": {"id": "r"}}

    def answer(request):
        return f"We have {request.results[0].get('data', {}).get('available', 'none')}."

    world.script(
        calls(("stock", {"sku": "A"})),
        lambda request: calls(("reply", {"text": answer(request)})),
        lambda request: says(answer(request)),
    )
    urls = {"ERP_URL": world.url, "DESK_URL": world.url, "MODEL_URL": f"{world.url}/model"}
    before = example("stock")
    del before["tools"]["stock"]["contract"]["versions"][1]
    await stage.publish({"id": "m", "ticket": "T", "warehouse": "north"})
    worker = await stage.spawn(before, **urls)

    outcome = await stage.outcome()
    assert (outcome["status"], outcome["output"]) == ("insufficient_information", MESSAGE)
    assert [request.json["text"] for request in world.at("tickets")] == [MESSAGE]
    for request in world.at("model"):
        told = [m["content"] for m in request.json["messages"] if m["role"] != "assistant"]
        assert not {"0", "1", "2"} & set("".join(told))
    _, report, _ = await stage.cli("contracts")
    assert "stock: 1 tasks affected" in report

    await worker.terminate()
    await stage.spawn(example("stock"), **urls)
    assert "retried: 1" in (await stage.cli("contracts", "stock", "--retry"))[1]
    assert (await stage.messages("outcomes", 2))[-1]["output"] == "We have 12."
    assert world.at("tickets")[-1].json["text"] == "We have 12."
