import asyncio
import json
import sys

import pytest
from pydantic import BaseModel

from stepline import Publisher, SteplineError, publish
from tests.support.apps import app

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def describe(task):
    return [task.event, task.key, task.user, task.tenant, task.attributes.get("type")]


class Ticket(BaseModel):
    text: str


async def test_the_client_publishes_and_waits_for_the_outcome_even_of_a_duplicate(stage):
    await stage.run(app(handler=describe, event_schema={"required": ["text"]}))
    options = {"key": 7, "event_id": "e", "user": "u", "tenant": "t", "schema": Ticket}
    options |= {
        "cloudevent": {"source": "desk", "type": "opened"},
        "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01",
    }
    async with Publisher() as publisher:
        outcome = await publisher.outcome(
            await publisher.publish(stage.topic, Ticket(text="Hi"), **options), "a"
        )
        assert (outcome["output"], outcome["trace_id"]) == (
            [{"text": "Hi"}, "7", "u", "t", "opened"],
            TRACE,
        )
        again = await publisher.publish(stage.topic, {"text": "Hi"}, **options)
        an_hour_later = type(again)(**vars(again) | {"sent_at": again.sent_at + 3_600_000})
        assert await publisher.outcome(an_hour_later, "a") == outcome
        with pytest.raises(SteplineError, match="became a dead letter"):
            await publisher.outcome(await publisher.publish(stage.topic, {}), "a")
        with pytest.raises(SteplineError, match="not sent: at /text"):
            await publisher.publish(stage.topic, {}, schema=Ticket)
        with pytest.raises(SteplineError, match="Did you mean"):
            await publisher.publish(stage.topic + "n", {})
    blocking = await asyncio.to_thread(publish, stage.topic, {"text": "Yo"}, wait_for="a")
    assert blocking["output"][0] == {"text": "Yo"}


async def test_a_file_published_again_in_another_form_makes_no_second_task(stage):
    (stage.folder / "a.csv").write_text("zip,n\n01234,1\n01234,1\n")
    (stage.folder / "b.csv").write_bytes(
        b"\xef\xbb\xbfExport\r\nZIP;N\r\n9;2\r\n01234;1\r\n\r\n01234;1\r\n"
    )
    await stage.run(app(handler=describe))
    for arguments in (["a.csv"], ["b.csv"], ["a.csv", "--batch", "tuesday"]):
        assert (await stage.cli("publish", stage.topic, *arguments, "--key", "Zip"))[0] == 0
    await stage.lag_is_zero()
    keys = [outcome["key"] for outcome in await stage.messages("outcomes")]
    assert sorted(keys) == ["01234"] * 4 + ["9"]


async def test_a_schema_types_cells_and_an_unclear_one_sends_nothing(stage):
    properties = {
        "orderId": {"type": "string"},
        "qty": {"type": "integer"},
        "price": {"type": ["number", "null"]},
        "gift": {"type": "boolean"},
    }
    (stage.folder / "s.json").write_text(json.dumps({"properties": properties}))
    rows = "ORDERID;qty;price;gift\n007;02;1.10;TRUE\n008;;;false\n"
    await stage.create_topic()

    async def publish_rows(text):
        (stage.folder / "t.csv").write_text(text)
        return await stage.cli("publish", stage.topic, "t.csv", "--schema", "s.json")

    code, _, errors = await publish_rows(rows + "009;1;1,5;true\n")
    assert (code, "t.csv:4: 'price' is '1,5'" in errors, "Nothing was sent" in errors) == (
        1,
        True,
        True,
    )
    await publish_rows(rows)
    assert [record.value for record in await stage.records(stage.topic)] == [
        b'{"orderId":"007","qty":2,"price":1.10,"gift":true}',
        b'{"orderId":"008","price":null,"gift":false}',
    ]


async def test_a_pipe_is_published_as_it_comes_and_an_error_says_what_was_sent(stage):
    await stage.create_topic()
    pipes = dict.fromkeys(["stdin", "stderr"], asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "stepline", "publish", stage.topic, "-", **pipes
    )
    process.stdin.write(b'{"n": 1}\n')
    assert await stage.messages(stage.topic, 1) == [{"n": 1}]
    _, errors = await process.communicate(b'{"n": 2}\n{"n":\n{"n": 4}\n')
    assert (b"-:3:" in errors, b"The first 2 events were sent and no others" in errors) == (
        True,
        True,
    )


async def test_the_rate_spreads_events_out(stage):
    (stage.folder / "e.json").write_text(json.dumps(list(range(11))))
    await stage.cli(
        "publish", stage.topic, "e.json", "--rate", "10", "--create", "--partitions", "1"
    )
    records = await stage.records(stage.topic)
    assert (len(records), records[-1].timestamp - records[1].timestamp >= 800) == (11, True)
