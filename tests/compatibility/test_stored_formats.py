"""What a release stored must open and resume in every later one.

To add the fixtures of a new format, set STEPLINE_TEST_SAVE_FORMAT to its folder's name.
"""

import asyncio
import base64
import contextlib
import json
import os
import signal
from pathlib import Path

import jsonschema
import pytest

from stepline import SteplineError
from stepline.agents import stored_tasks
from stepline.consumers import preflight
from stepline.operators.trials.simulated_tasks import Checkpoint
from stepline.producers.kafka import key_log
from stepline.producers.kafka.reader import record_of
from stepline.schemas import publication
from stepline.schemas.definitions.app import App
from stepline.schemas.support import clock
from stepline.schemas.wire.records import Record, bytes_from_json, bytes_to_json
from stepline.state.journal import codec
from stepline.state.store import Snapshot, StoredTask
from stepline.state.vault.master import MasterKeys
from stepline.testing import simulate_async
from stepline.tools.jobs import Mailbox
from tests.agents.handler import programs
from tests.agents.relatives.programs import does
from tests.compatibility import story
from tests.support.waiting import until
from tests.support.world import DROP, says, status

HERE = Path(__file__).parent
SCHEMAS = {
    "outcomes": "outcome",
    "dead-letters": "dead-letter",
    "approvals": "request",
    "audit": "audit-record",
    "parked": "parked-task",
    "skipped": "skip",
}
UNFINISHED = ("approval", "queued", "unknown", "job", "confirmation", "backoff", "running")
READS = {
    b"list": ("LRANGE", 0, -1),
    b"hash": ("HGETALL",),
    b"zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    b"set": ("SMEMBERS",),
    b"string": ("GET",),
}
WRITES = {"list": "RPUSH", "hash": "HSET", "zset": "ZADD", "set": "SADD", "string": "SET"}


def lines(path, stage):
    return [
        json.loads(line)
        for line in path.read_text().replace("<namespace>", stage.namespace).splitlines()
    ]


def save(path, stage, items):
    path.write_text(
        "".join(f"{json.dumps(item)}\n" for item in items).replace(stage.namespace, "<namespace>")
    )


def use_key(stage, monkeypatch, folder):
    monkeypatch.setenv("STEPLINE_ENCRYPTION_KEY_FILE", str(folder / "master-key.txt"))
    stage.client._store.vault.master = MasterKeys()


async def take_up(stage, monkeypatch, definition, folder, source):
    """Put the fixtures on the servers, and start a worker on them."""
    if (folder / "master-key.txt").exists():
        use_key(stage, monkeypatch, folder)
    definition["tool_execution"]["send_within_seconds"] = 2
    app = App.model_validate(stage.bound(definition))
    await stage.create_topic()
    await preflight.prepare_topics(stage.admin, app, app.agents)
    await key_log.create(stage.admin, stage.namespace)
    for record in map(Record.from_json, lines(folder / "topics.jsonl", stage)):
        if kind := SCHEMAS.get(record.topic.rpartition(".")[2]):
            jsonschema.validate(
                json.loads(record.value),
                json.loads((publication.FOLDER / f"{kind}.json").read_text()),
            )
        await stage.producer.send_and_wait(
            record.topic, record.value, record.key, headers=list(record.headers)
        )
    if source == "redis":
        for command in lines(folder / "redis.jsonl", stage):
            await stage.redis.execute_command(*map(bytes_from_json, command))
    else:
        for name in app.agents:
            await stage.replay(definition, "--agent", name, "--mode", "recover", "--rebuild")
    await stage.run(definition)
    return app


@pytest.mark.parametrize("folder", sorted(HERE.glob("v[0-9]*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize("source", ["redis", "topics alone"])
async def test_every_stored_task_opens_and_resumes(stage, world, monkeypatch, folder, source):
    definition = story.definition(world)
    app = await take_up(stage, monkeypatch, definition, folder, source)
    for name in ("completed", "orders", "failed", "cancelled"):
        task = await stage.task(name)
        assert (
            task["outcome"]["event_id"],
            bool(await stage.client.diagnose(task["task_id"])),
        ) == (name, True)
    await stage.task("skipped", status="skipped")
    if folder.name >= "v4":
        assert (await stage.task("erased"))["journal"] == []
        assert (await stage.client.export(key="erased"))["erased_at"]
        await stage.publish({"id": "erased"}, key="again")
    await stage.client.retry((await stage.task("failed"))["task_id"], by="ops")
    await Mailbox(stage.client._store, "job", app.tools["job"].job, "x").deliver({"id": "x"})

    async def all_have_ended():
        for request in await stage.client.requests():
            who = {"by": "ops", "request": request["id"]}
            with contextlib.suppress(SteplineError):  # It may have expired.
                if request["kind"] == "unknown_write":
                    await stage.client.resolve(
                        request["task_id"], happened=True, result={"id": "x"}, **who
                    )
                else:
                    await stage.client.approve(request["task_id"], **who)
        outcomes = await stage.outcomes()
        return (
            outcomes.keys() >= set(UNFINISHED)
            and outcomes["failed"]["generation"] == 2
            and outcomes
        )

    outcomes = await until(all_have_ended, 60)
    assert {outcomes[name]["status"] for name in {*UNFINISHED, "failed"} - {"confirmation"}} == {
        "completed"
    }
    await stage.lag_is_zero()
    assert [request.json["id"] for request in world.at("mail")] == ["queued"]
    assert [len(world.at(name)) for name in ("approval", "unknown", "job")] == [1, 0, 0]
    first_turns = [
        json.loads(r.json["messages"][1]["content"])
        for r in world.at("model")
        if r.round == 1 and r.event["id"] != "erased"
    ]
    assert first_turns == [
        {"source": "event", "memory": {"last": "approval"}, "data": {"id": "queued"}}
    ]


@pytest.mark.skipif("STEPLINE_TEST_SAVE_FORMAT" not in os.environ, reason="only to add fixtures")
async def test_save_the_fixtures(stage, world, monkeypatch):
    (folder := HERE / os.environ["STEPLINE_TEST_SAVE_FORMAT"]).mkdir(exist_ok=True)
    (folder / "master-key.txt").write_text(base64.b64encode(b"test" * 8).decode())
    use_key(stage, monkeypatch, folder)
    definition, usual = story.definition(world), world.routes["model"]
    world.routes |= {"unknown": DROP, "backoff": status(500), "running": lambda _: world.held({})}
    world.routes["model"] = lambda r: (
        says("", "length") if (r.event["id"], r.round) == ("failed", 2) else usual(r)
    )
    worker = await stage.spawn(definition)
    await stage.publish({"id": "erased"}, key="erased")
    await stage.outcomes(1)
    await stage.client.erase(key="erased", by="ops")
    for name in ("completed", "skipped", "failed", *story.TOOLS):
        await stage.publish({"id": name}, key=name)
    await stage.publish({"id": "queued"}, {"id": "cancelled"}, b"\xff", key="approval")
    await stage.client.cancel((await stage.task("cancelled", status="queued"))["task_id"], by="ops")
    await stage.outcomes(5)
    await stage.requests(3)
    for name in ("job", "backoff"):
        await stage.task(name, status="waiting")
    await until(lambda: world.at("running"))
    await stage.messages("dead-letters", 2)
    worker.signal(signal.SIGKILL)
    await save_servers(stage, folder, "a")
    await save_handlers(folder)


@pytest.mark.skipif("STEPLINE_TEST_SAVE_FORMAT" not in os.environ, reason="only to add fixtures")
async def test_save_the_fixtures_of_conversations(stage):
    worker = await stage.spawn(story.conversations())
    children = (["delegate", "b", does("c", *waits)] for waits in ([], [["signal", "go", None]]))
    first = does("first", ["next", None], ["together", *children], ["signal", "paid", None])
    await stage.publish(first, does("burst"), does("answer"), does("queued"), key="k")
    task = await stage.task("first", lambda t: "'go'" in str(t["children"]))
    await stage.outcomes(1, agent="b")
    await stage.lag_is_zero()
    worker.signal(signal.SIGKILL)
    await stage.client.signal(task["task_id"], "paid", 20)
    folder = HERE / os.environ["STEPLINE_TEST_SAVE_FORMAT"] / "conversations"
    await save_servers(stage, folder, "a", "b")


@pytest.mark.parametrize(
    "folder", sorted(HERE.glob("v*/conversations")), ids=lambda f: f.parent.name
)
@pytest.mark.parametrize("source", ["redis", "topics alone"])
async def test_a_stored_conversation_goes_on_with_its_children_and_signals(
    stage, monkeypatch, folder, source
):
    await take_up(stage, monkeypatch, story.conversations(), folder, source)
    task = await stage.task("first", lambda t: "'go'" in str(t["children"]))
    (waiting,) = (child for child in task["children"] if child["status"] == "waiting")
    await stage.client.signal(waiting["task_id"], "go")
    await stage.publish(does("last"), key="k")
    assert {name: o["output"] for name, o in (await stage.outcomes(2)).items()} == {
        "first": [["first", "burst"], "answer", [[["c"]], [["c"], True]], 20],
        "queued": [["queued", "last"]],
    }


async def save_servers(stage, folder, *agents):
    commands = []
    for key in sorted(await stage.redis.keys(f"stepline:{{{stage.namespace}*")):
        if (kind := await stage.redis.type(key)) in READS and not key.endswith(
            (b"witness", b"flags", b"workers")
        ):
            name, *arguments = READS[kind]
            flat = await stage.client._store._batcher.command(name, key.decode(), *arguments)
            flat = [flat] if kind == b"string" else flat[::-1] if kind == b"zset" else flat
            commands.append([WRITES[kind.decode()], key.decode(), *map(bytes_to_json, flat)])
    records = [
        record_of(m).to_json()
        for kind in (*SCHEMAS, "journals", "memory")
        for agent in agents
        for m in await stage.records(kind, agent)
    ]
    records += [record_of(m).to_json() for m in await stage.records("keys", "stepline")]
    # A seal covers the readable fields too, so the namespace in them must stay as it is.
    for record in (record for record in records if '"sealed":' in str(record.get("value"))):
        record["value"] = {"base64": base64.b64encode(record["value"].encode()).decode()}
    folder.mkdir(parents=True, exist_ok=True)
    save(folder / "redis.jsonl", stage, commands)
    save(folder / "topics.jsonl", stage, records)


async def save_handlers(folder):
    stored = []
    for seed in range(100, 200):
        program = programs.generate(seed, ["step", "read", "write", "fail", "sleep", "nap"])
        program["parts"].append({"kind": "approved", "name": "n9991"})
        result = await simulate_async(programs.World(seed).app(), program)
        task = result.journal.task
        entries = [entry.decode() for entry in task.entries]
        if result.status == "waiting" and '"elapsed"' in "".join(entries) and len(stored) < 4:
            about = {"seed": seed, "format": task.snapshot.format}
            stored.append(about | {"task_id": task.snapshot.task_id, "entries": entries})
    (folder / "handlers.json").write_text(json.dumps(stored, indent=1) + "\n")


def stored_handlers(folder):
    return json.loads((folder / "handlers.json").read_text())


@pytest.mark.parametrize(
    "stored",
    [
        task
        for file in sorted(HERE.glob("v*/handlers.json"))
        for task in stored_handlers(file.parent)
    ],
    ids=lambda task: f"{task['format']}-{task['seed']}",
)
async def test_a_concurrent_handler_that_waits_for_approval_resumes(stored):
    """Its event is its program. Each had one write left to make."""
    world = programs.World(0)
    task = StoredTask(Snapshot(stored["task_id"]), [line.encode() for line in stored["entries"]])
    asked_at = json.loads(stored["entries"][-1])["at"]
    journal = Checkpoint(task, skipped_ms=asked_at - clock.now_ms())
    result = await simulate_async(world.app(), journal=journal, approve=True)
    assert (result.status, world.writes.total()) == ("completed", 1)


async def test_a_task_whose_steps_rest_on_the_first_formats_order_of_replay_resumes():
    async def handle(task):
        async def branch(name):
            order.append(await task.step(name, str))

        order = []
        await asyncio.gather(branch("a"), branch("b"))
        await task.step(f"after {order[0]}", str)
        return await task.step("new", "".join, order)

    app = App(agents={"a": {"topics": ["in"], "handler": handle}})
    stored = stored_handlers(HERE / "v1")[0]
    # `b` ended first, but that release replayed `a` first, and went on from there.
    steps = [{"path": path, "value": path} for path in ("b", "a", "after a")]
    lines = [json.dumps({"v": 1, "kind": "step", "at": 1} | step) for step in steps]
    entries = [line.encode() for line in (stored["entries"][0], *lines)]
    journal = Checkpoint(StoredTask(Snapshot(stored["task_id"]), entries))
    assert (await simulate_async(app, journal=journal)).output == "ab"


def test_a_decoded_event_of_format_3_opens_without_a_registry():
    line = (Path(__file__).parent / "v3/decoded-event.json").read_bytes()
    event = stored_tasks.stored_event("a-00-0", codec.decode(line))
    assert (event.data, event.record.key) == ({"n": 25}, b"7")
    assert event.record.key_on_kafka == b"\0\0\0\0\2\x0e"
