"""Real prices, GitHub's example deliveries, and the CloudEvents conformance cases."""

import asyncio
import csv
import json
from datetime import date

import pytest

from tests.examples.test_market_watch import watch
from tests.producers.test_webhooks import SECRET, github_headers
from tests.support.apps import app


def tick(symbol, day, price):
    days = (date.fromisoformat(day) - date(1970, 1, 1)).days
    return {"symbol": symbol, "day": days, "price": float(price)}


@pytest.mark.timeout(500)
async def test_the_market_watch_on_real_prices(data, stage, world):
    def rows(path):
        return list(csv.DictReader((data / "market" / path).read_text().splitlines()))

    oil = [tick("WTI", row["Date"], row["Price"]) for row in rows("oil/wti-daily.csv")]
    shares = [
        tick(r["Stock"], r["Date"], r["Close"]) for r in rows("plotly/dash-stock-ticker-demo.csv")
    ]
    assert min(t["price"] for t in oil) < 0
    await watch(stage, world, oil, sorted(shares, key=lambda t: t["day"]))


async def test_githubs_deliveries_posted_twice_make_36_tasks_in_order_per_issue(data, stage):
    handled = []

    async def handle(task):
        await asyncio.sleep(0.05 if len(handled) % 2 else 0)
        handled.append((task.key, task.event_id))

    route = {"verify": {"github": SECRET}, "key": "event.issue.id"}
    _, url = await stage.serve(
        "ingest", app(handler="tests.support.handlers:echo") | {"webhooks": {"gh": route}}
    )
    await stage.run(app(handler=handle))
    posted = []
    for file in sorted((data / "github-webhooks/payloads").glob("*/*.json")):
        body, delivery = file.read_bytes(), f"{file.parent.name}/{file.name}"
        posted.append((str(json.loads(body)["issue"]["id"]), delivery))
        for _ in range(2):
            reply = await stage.http.post(
                f"{url}/webhooks/gh", content=body, headers=github_headers(body, delivery)
            )
            assert reply.status_code == 202
    await stage.lag_is_zero()
    assert len(await stage.records("outcomes")) == len(posted) == 36
    assert sorted(handled, key=lambda pair: pair[0]) == sorted(posted, key=lambda pair: pair[0])


async def test_the_cloudevents_examples(data, stage):
    folder = data / "cloudevents"
    files = sorted((folder / "spec/examples").glob("*.json"))
    for file in files:  # Some share an ID, so each gets a key of its own.
        kind = b"cloudevents-batch" if "batch" in file.name else b"cloudevents"
        await stage.publish(
            file.read_bytes(),
            key=file.stem,
            headers=[("content-type", b"application/%b+json" % kind)],
        )
    await stage.run(app(handler="tests.support.handlers:echo"))
    await stage.lag_is_zero()
    outputs = {o["key"]: o["output"] for o in await stage.messages("outcomes")}
    bad = {r.key.decode() for r in await stage.records("dead-letters")}
    assert bad == {"batch", "batch-empty", "base64-placeholder"}
    assert outputs.pop("base64-no-content-type") == {"xyz": 123}
    assert outputs == {
        f.stem: json.loads(f.read_bytes())["data"] for f in files if f.stem in outputs
    }
    assert len(outputs) == 4
