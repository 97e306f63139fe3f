from stepline.testing import ScriptedModel, call, simulate
from tests.manual.pages import blocks, python_of


def test_the_readmes_agent():
    model = ScriptedModel(call("stock", sku="A-1"), "Twelve.")
    assert simulate(python_of("README")["app"], {}, model=model).output == "Twelve."
    assert model.seen[1] == '{"status":"ok","data":12}'
    assert len(blocks("README", "python")[0].splitlines()) <= 15
