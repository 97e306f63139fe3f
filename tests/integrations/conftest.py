import pytest

from tests.integrations.shops import fickle

LOOK, PAY = ("order", {"id": "A"}), ("refund", {"order": "A", "amount": 20})


@pytest.fixture
def shop(world, monkeypatch):
    monkeypatch.setenv("SHOP_URL", world.url)
    model = fickle([LOOK, ("order", {"id": "B"})], [PAY], "Refunded, #.")
    world.routes |= {"model": model, "order": {"total": 20}, "refund": {"id": "r"}}
    return world


def told(world):
    """What the model was last told of each call."""
    messages = world.at("model")[-1].json["messages"]
    return [str(message["content"]) for message in messages if message["role"] == "tool"]
