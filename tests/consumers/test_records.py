"""What becomes of each kind of record on a real topic."""

import base64
import json

import pytest
from aiokafka.admin import NewTopic
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from structlog.testing import capture_logs

from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import echo
from tests.support.waiting import until
from tests.support.world import calls, says

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_a_ticket_goes_all_the_way(stage, world):
    world.script(
        calls(("stock", {"sku": "A1"})),
        calls(("reply", {"text": "12 left"})),
        says("Answered.", prompt_tokens=30, completion_tokens=4),
    )
    world.routes |= {"stock": {"available": 12}, "reply": {"id": "r1"}}
    tools = {"stock": read_tool(world, "stock"), "reply": write_tool(world, "reply")}
    traceparent = f"00-{TRACE}-00f067aa0ba902b7-01".encode()
    await stage.publish({"id": 7}, key="ticket", headers=[("traceparent", traceparent)])
    with capture_logs() as lines:
        await stage.run(model_app(world, tools, event_id="/id"))
        outcome = await stage.outcome()
        await stage.lag_is_zero()

    assert (outcome["event_id"], outcome["status"], outcome["output"]) == (
        "7",
        "completed",
        "Answered.",
    )
    assert outcome["position"] == {"topic": stage.topic, "partition": 0, "offset": 0}
    assert outcome["usage"] == {
        "input_tokens": 30,
        "output_tokens": 4,
        "cached_tokens": 0,
        "cache_write_tokens": 0,
        "model_calls": 3,
        "tool_calls": 2,
        "lost_calls": 0,
    }
    assert [record.key for record in await stage.records("outcomes")] == [b"ticket"]
    (headers,) = (request.headers for request in world.at("reply"))
    assert headers["traceparent"].startswith(f"00-{TRACE}-")
    assert [headers[f"X-Agent-{name}"] for name in ("Task-Id", "Tool", "Round")] == [
        outcome["task_id"],
        "reply",
        "2",
    ]
    assert len(headers["X-Idempotency-Key"]) == 32
    logged = [(x["trace_id"], x["task_id"], x["tool"], x["round"]) for x in lines if "tool" in x]
    assert logged == [
        (TRACE, outcome["task_id"], "stock", 1),
        (TRACE, outcome["task_id"], "reply", 2),
    ]


async def test_the_same_event_twice_is_one_task_and_other_content_is_a_dead_letter(stage):
    same = [b'{"id": "e", "price": 1.5}', b'{ "price":1.50, "id":"e" }']
    await stage.publish(*same, b'{"id": "e", "price": 2}', key="k")
    await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    assert len(await stage.records("outcomes")) == 1
    (letter,) = await stage.messages("dead-letters")
    assert (letter["cause"], letter["position"]["offset"]) == ("id_conflict", 2)


async def test_bad_records_keep_their_bytes_and_the_partition_moves_on(stage):
    avro = b"\x00\x00\x00\x00\x2a\x06foo\xff"
    bad = [b"", b"{oops", avro, b"[" * 65 + b"]" * 65, b'{"n": "text"}', b"null", b" " * 2000]
    await stage.publish(*bad, None, b'{"n": 1}', key=b"\x83", headers=[("h", b"\xc3\x28")])
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    with capture_logs() as lines:
        worker = await stage.run(app(handler=echo, event_schema=schema, max_event_bytes=1000))
        await stage.lag_is_zero()
        await worker.stop()

    letters = await stage.messages("dead-letters")
    assert [letter["cause"] for letter in letters] == [
        *("not_json", "not_json", "unsupported_encoding", "not_json"),
        *("invalid_event", "invalid_event", "too_large"),
    ]
    values = [letter["record"]["value"] for letter in letters]
    assert [
        v.encode() if isinstance(v, str) else base64.b64decode(v["base64"]) for v in values
    ] == bad
    assert letters[0]["record"]["headers"] == [["h", {"base64": "wyg="}]]
    assert "Avro or Protobuf" in letters[2]["reason"]
    assert (await stage.outcome())["key"] == {"base64": "gw=="}
    assert [line["tombstones"] for line in lines if line["event"] == "stopped"] == [1]


async def test_json_null_is_an_event_and_confluent_framing_is_read(stage):
    await stage.publish(b"null", b'\x00\x00\x00\x00\x07{"framed": true}', key="k")
    await stage.run(app(handler=echo))
    assert [o["output"] for o in (await stage.outcomes(2)).values()] == [None, {"framed": True}]


async def test_filtered_events_make_no_task(stage):
    await stage.publish({"level": 1}, {"level": 9}, {"other": 1})
    await stage.run(app(handler=echo, filter="event.level > 5"))
    await stage.lag_is_zero()
    assert (await stage.outcome())["output"] == {"level": 9}
    assert [letter["cause"] for letter in await stage.messages("dead-letters")] == ["filter_error"]


@pytest.mark.parametrize("codec", ["gzip", "lz4", "snappy", "zstd"])
async def test_compressed_batches_are_read(stage, codec):
    producer = await stage.new_producer(compression_type=codec, linger_ms=50)
    await stage.publish(*({"n": n, "text": "abc" * 99} for n in range(5)), producer=producer)
    await stage.run(app(handler=echo))
    assert sorted(o["output"]["n"] for o in (await stage.outcomes(5)).values()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("size", [30_000, 1_500_000], ids=["for the broker", "for the client"])
async def test_what_is_too_large_for_kafka_becomes_a_pointer(stage, size):
    names = [f"{stage.namespace}.a.{kind}" for kind in ("outcomes", "dead-letters")]
    limit = {"max.message.bytes": "10000"}
    await stage.admin.create_topics([NewTopic(name, 1, 1, topic_configs=limit) for name in names])

    async def inflate(task):
        return "x" * task.event["size"]

    events = [{"id": "large", "size": size}, b"\xff" * 900_000]
    await stage.publish(*events, *({"id": n, "size": 900} for n in range(30)))
    await stage.run(app(handler=inflate, event_id="/id"))
    await stage.lag_is_zero()

    outcomes = await stage.outcomes(31)
    large = outcomes.pop("large")
    assert (large["status"], large["output"]) == ("completed", None)
    assert "tasks show" in large["omitted"]
    assert len((await stage.task("large"))["outcome"]["output"]) == size
    assert {len(outcome["output"]) for outcome in outcomes.values()} == {900}
    (letter,) = await stage.messages("dead-letters")
    assert (letter["record"], letter["position"]["offset"]) == (None, 1)


async def test_a_header_name_that_is_not_utf8_costs_no_other_record(stage):
    class RawName(str):
        def encode(self, *_):
            return b"\xc3\x28"

    await stage.create_topic(partitions=2)
    await stage.publish({"id": 1}, {"id": 2}, {"id": 3}, partition=0)
    await stage.publish({"id": 4}, partition=1)
    producer = await stage.new_producer(enable_idempotence=False)
    batch = producer.create_batch()
    batch._builder = _DefaultRecordBatchBuilderPy(2, 0, False, -1, -1, 0, 1000)
    batch.append(timestamp=None, key=None, value=b"{}", headers=[(RawName("x"), b"")])
    await (await producer.send_batch(batch, stage.topic, partition=1))
    await stage.publish({"id": 5}, partition=1)

    await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    assert sorted(await stage.outcomes()) == list("12345")
    (letter,) = await stage.messages("dead-letters")
    assert (letter["cause"], letter["position"]["offset"]) == ("unreadable_record", 1)


async def test_an_event_that_always_fails_is_dead_lettered_after_counted_attempts(stage):
    async def handle(task):
        return 1 / task.event["n"]

    await stage.publish({"id": "bad", "n": 0}, {"id": "good", "n": 1}, key="k")
    await stage.run(app(handler=handle, event_id="/id"))
    outcomes = await stage.outcomes(2)
    assert [outcome["status"] for outcome in outcomes.values()] == ["failed", "completed"]
    (letter,) = await stage.messages("dead-letters")
    assert letter["reason"].startswith(
        "Attempt 3 raised ZeroDivisionError: division by zero (at test_"
    )
    assert json.loads(letter["record"]["value"]) == {"id": "bad", "n": 0}


async def test_numbers_are_the_same_after_a_resume(stage):
    payload = b'{"big":130775545883395173,"huge":18446744073709551616,"none":[],"price":1.10}'

    async def handle(task):
        kept = await task.step("keep", lambda: task.event)
        await task.sleep(0.05)
        return kept

    await stage.publish(payload)
    await stage.run(app(handler=handle))
    await stage.outcome()
    assert payload in (await stage.records("outcomes"))[0].value


async def test_every_key_of_finished_tasks_expires(stage):
    async def handle(task):
        await task.sleep(0.01)

    await stage.publish(*({"n": n} for n in range(200)), key=lambda event: str(event["n"] % 20))
    await stage.run(app(handler=handle))
    await stage.outcomes(200)

    async def all_expire():
        # What is left grows with workers and partitions, not with tasks.
        keys = await stage.redis.keys(f"stepline:{{{stage.namespace}:a:??}}:*")
        lifetimes = [await stage.redis.ttl(key) for key in keys if not key.endswith(b":witness")]
        return len(lifetimes) >= 400 and min(lifetimes) > 0

    await until(all_expire)


async def test_several_agents_share_a_process_with_a_group_each(stage):
    definition = app(handler=echo)
    definition["agents"]["b"] = definition["agents"]["a"]
    await stage.publish({"n": 1})
    await stage.run(definition)
    ids = {o["task_id"] for name in "ab" for o in (await stage.outcomes(1, agent=name)).values()}
    assert len(ids) == 2


async def test_a_renamed_agent_keeps_its_offsets_and_tasks(stage):
    await stage.publish({"id": 1})
    worker = await stage.run(app(handler=echo, event_id="/id"))
    await stage.lag_is_zero()
    await worker.stop()
    renamed = app(handler=echo, event_id="/id", id="a")
    renamed["agents"] = {"b": renamed["agents"]["a"]}
    await stage.publish({"id": 1}, {"id": 2})
    await stage.run(renamed)
    await stage.lag_is_zero()
    assert list(await stage.outcomes(agent="b")) == ["2"]
