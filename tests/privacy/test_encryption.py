import asyncio
import json

import pytest

from stepline import App, Client, Publisher, SteplineError, Unsealer
from stepline.consumers.recovery.rebuilding import survey
from stepline.schemas.errors import Altered
from stepline.schemas.wire import subjects, task_ids
from stepline.state.vault import seals
from stepline.state.vault.master import MasterKeys
from tests.privacy import shop
from tests.privacy.shop import holding, in_redis, new_key, on_our_topics, send
from tests.support import apps
from tests.support.handlers import echo
from tests.support.waiting import until

TEXT = "MARK-12-Elm-Street"
VARIABLE = "STEPLINE_ENCRYPTION_KEY"


class Kms:
    """Like a real one, it keeps what it wraps to itself, and checks the context."""

    def __init__(self):
        self.keys, self.is_down = {}, False

    async def wrap(self, data_key, context):
        self.keys[handle := str(len(self.keys)).encode(), context] = data_key
        return handle

    async def unwrap(self, wrapped, context):
        if self.is_down:
            raise ConnectionError("no route to the KMS")
        return self.keys[wrapped, context]


kms = Kms()


def key_of(stage, kind, task_id):
    agent, bucket, local = task_ids.split(task_id)
    return f"stepline:{{{stage.namespace}:{agent}:{bucket}}}:{kind}:{local}"


def test_no_change_to_a_sealed_message_goes_unnoticed():
    seal = seals.Seal("u1:0:00000000", bytes(range(seals.DATA_KEY_BYTES)))
    message = b'{"version":1,"task_id":"t","status":"failed","output":"secret","new":"secret"}'
    outer = json.loads(seal.close_message(message))
    assert (outer["status"], outer["output"], outer["new"]) == ("failed", None, None)
    assert seal.close_message(message) == seal.close_message(message)
    sealed, place = seals.parts_of(outer)
    assert seal.open(sealed, place) == message

    flipped = (sealed[:n] + bytes([sealed[n] ^ 1]) + sealed[n + 1 :] for n in range(len(sealed)))
    attempts = [(data, place) for data in (*flipped, *(sealed[:n] for n in range(len(sealed))))]
    attempts += [seals.parts_of(outer | {name: "x"}) for name in ("task_id", "status", "output")]
    for attempt in attempts:
        with pytest.raises(Altered):
            seal.open(*attempt)


@pytest.mark.parametrize(
    "key", ["", "short", "x" * 43 + "!", "A" * 43 + "=,", "no.such:thing", "os:sep"]
)
def test_a_mistaken_key_is_refused_and_not_repeated(key, monkeypatch):
    monkeypatch.setenv(VARIABLE, key)
    with pytest.raises(SteplineError, match=VARIABLE) as raised:
        MasterKeys()
    assert len(key) < 20 or key[:20] not in str(raised.value)


@pytest.mark.parametrize("change", ["altered", "swapped", "reordered", "plain", "decision"])
async def test_a_task_with_changed_ciphertext_stops_and_is_kept(stage, world, change):
    worker = await stage.run(app := shop.app(world))
    ids = [await send(stage, "ann", "approved", TEXT, id=name) for name in ("one", "two")]
    one, two = [
        (await stage.task(n, lambda t: t["requests"], status="waiting"))["task_id"] for n in ids
    ]
    await worker.stop()
    redis, journal = stage.redis, key_of(stage, "j", one)
    await stage.client.approve(two, by="op")
    if change == "decision":
        mapping = await redis.hgetall(key_of(stage, "s", two))
        await redis.hset(key_of(stage, "s", one), mapping=mapping)
        await stage.client.signal(one, "wake")
    else:
        await stage.client.approve(one, by="op")
        own = await redis.lindex(journal, 2)
        new = {
            "altered": own[:-1] + bytes([own[-1] ^ 1]),
            "swapped": await redis.lindex(key_of(stage, "j", two), 2),
            "reordered": await redis.lindex(journal, 1),
            "plain": (await stage.client._store.read(one)).entries[2],
        }
        await redis.lset(journal, 2, new[change])

    await stage.run(app)
    await stage.task("two", status="completed")
    await stage.task(
        "one", lambda task: "has been altered" in (task["why"] or ""), status="waiting"
    )
    assert len(world.at("approved")) == 1
    assert await stage.records("dead-letters") == []


@pytest.mark.parametrize("key", [None, new_key()], ids=["missing", "wrong"])
async def test_work_waits_for_the_right_master_key(stage, world, master_key, monkeypatch, key):
    worker = await stage.run(app := shop.app(world))
    waiting = await stage.task(await send(stage, "ann", "signal", TEXT), status="waiting")
    await stage.lag_is_zero()
    await worker.stop()
    await stage.client.signal(waiting["task_id"], "go")
    await send(stage, "bob", "echo", TEXT)
    await stage.publish(TEXT.encode(), key="bad")

    monkeypatch.setenv(VARIABLE, key) if key else monkeypatch.delenv(VARIABLE)
    worker = await stage.run(app)
    await stage.held_up(VARIABLE)
    async with Client() as without:
        assert [task["status"] for task in await without.tasks()] == ["ready"]
        with pytest.raises(SteplineError, match=VARIABLE):
            await without.task(waiting["task_id"])
    await worker.stop()
    await shop.empty_redis(stage)
    worker = await stage.run(app)
    await stage.held_up(VARIABLE)
    await worker.stop()
    assert await stage.records("dead-letters") == await stage.records("outcomes") == []

    monkeypatch.setenv(VARIABLE, master_key)
    await stage.run(app)
    assert {m["status"] for m in (await stage.outcomes(2)).values()} == {"completed"}
    assert holding(TEXT, await in_redis(stage) | await on_our_topics(stage)) == []


async def test_a_kms_holds_the_key_and_its_outage_only_pauses(stage, world, monkeypatch):
    monkeypatch.setenv(VARIABLE, f"{__name__}:kms")
    worker = await stage.run(app := shop.app(world))
    await send(stage, "ann", "echo", TEXT)
    await stage.outcomes(1)
    await worker.stop()
    monkeypatch.setattr(kms, "is_down", True)
    await stage.run(app)
    await send(stage, "ann", "recall", "more", key="ann-echo")
    await stage.held_up("no route to the KMS")
    kms.is_down = False
    async with Unsealer() as unsealer:
        outcome = await unsealer.unseal((await stage.outcomes(2))["ann-recall"])
    assert outcome["output"] == [TEXT]


async def test_turning_it_on_leaves_older_data_readable(stage, world, master_key, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    app = shop.app(world)
    old = await stage.spawn(app)
    await send(stage, "ann", "refund", "old")
    waiting = await stage.task(await send(stage, "ann", "approved", TEXT), status="waiting")
    await stage.task("ann-refund", status="completed")

    new = await stage.spawn(app, **{VARIABLE: master_key})
    await stage.held_up(VARIABLE)  # The worker without a key has stopped by itself.
    await old.terminate()
    await stage.client.approve(waiting["task_id"], by="op")
    await send(stage, "bob", "refund", "new", order="ann-refund")
    assert (await stage.task("bob-refund", status="completed"))["outcome"]["output"] == {
        "id": "old"
    }
    await stage.task("ann-approved", status="completed")
    assert [key for key in holding(TEXT, await in_redis(stage)) if ":m:" not in key] == []

    await shop.rebuilt(stage, new)
    for name, output in (("ann-refund", "old"), ("ann-approved", TEXT)):
        assert (await stage.task(name))["outcome"]["output"] == {"id": output}


@pytest.mark.long
async def test_the_master_key_is_rotated_under_load(stage, world, master_key, monkeypatch):
    app, old, new, sent = shop.app(world), master_key, new_key(), []
    await stage.create_topic(4)
    workers = [await stage.spawn(app)]
    waiting = await stage.task(await send(stage, "first", "signal", TEXT), status="waiting")

    async def load():
        while True:
            sent.append(await send(stage, f"u{len(sent) // 3}", "echo", TEXT, id=f"e{len(sent)}"))
            await asyncio.sleep(0.02)

    async def deploy(keys):
        workers.append(await stage.spawn(app, **{VARIABLE: keys}))
        await workers[-2].terminate()

    loading = asyncio.create_task(load())
    await deploy(f"{old},{new}")
    code, _, errors = await stage.cli("keys", "rotate", **{VARIABLE: f"{new},{old}"})
    assert (code, "another master key" in errors) == (1, True)
    await deploy(f"{new},{old}")
    history = [record.value for record in await stage.records("journals")]
    assert (await stage.cli("keys", "rotate", **{VARIABLE: f"{new},{old}"}))[0] == 0
    await deploy(new)
    count = len(sent)
    await until(lambda: len(sent) > count + 10)
    loading.cancel()
    await stage.outcomes(len(sent))
    assert not [x for worker in workers for x in worker.lines("paused") if "key" in x["reason"]]
    assert [record.value for record in await stage.records("journals")][: len(history)] == history

    monkeypatch.setenv(VARIABLE, new)
    await shop.rebuilt(stage, workers[-1])
    async with Client() as client, Unsealer() as unsealer:
        await client.signal(waiting["task_id"], "go", TEXT)
        outcomes = await until(lambda: _with(stage, "first-signal"))
        assert {(await unsealer.unseal(m))["output"] for m in outcomes.values()} == {TEXT}
    monkeypatch.setenv(VARIABLE, old)
    async with Unsealer() as unsealer:
        with pytest.raises(SteplineError, match="does not open"):
            await unsealer.unseal(outcomes["e0"])


async def _with(stage, event_id):
    return event_id in (outcomes := await stage.outcomes()) and outcomes


async def test_other_agents_and_publishers_get_sealed_outcomes_whole(stage):
    app = apps.app(handler=f"{echo.__module__}:echo")
    await stage.create_topic()
    bound = stage.bound(app)
    bound["agents"]["b"] = bound["agents"]["a"] | {"topics": [f"{stage.namespace}.a.outcomes"]}
    stage.bound = lambda _: bound
    await stage.run(app)
    async with Publisher() as publisher:
        receipt = await publisher.publish(stage.topic, {"text": TEXT}, user="ann")
        assert (await publisher.outcome(receipt, "a"))["output"] == {"text": TEXT}
    (second,) = (await stage.outcomes(1, agent="b")).values()
    assert (second["output"], second["version"]) == (None, 4)
    async with Unsealer() as unsealer:
        assert (await unsealer.unseal(second))["output"]["output"] == {"text": TEXT}
    assert (await stage.client.erase(user="ann", by="op"))["finished_tasks"] == 2


async def test_an_app_can_leave_outcomes_and_requests_readable(stage, world):
    await stage.run(shop.app(world, plain_topics=["outcomes", "approvals"]))
    await send(stage, "ann", "echo", TEXT)
    await send(stage, "ann", "approved", TEXT)
    await stage.outcomes(1)
    await stage.messages("approvals", 1)
    plain = [f"{stage.namespace}.a.{kind}" for kind in ("approvals", "outcomes")]
    assert holding(TEXT, await in_redis(stage) | await on_our_topics(stage)) == plain
    assert plain[0] in str((await stage.client.plan_erasure(user="ann"))["remains"])


async def test_a_command_with_a_wrong_key_wraps_no_data_key(stage, world, master_key, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    worker = await stage.run(app := shop.app(world))
    waiting = await stage.task(await send(stage, "ann", "signal", TEXT), status="waiting")
    await worker.stop()
    monkeypatch.setenv(VARIABLE, master_key)
    await stage.run(app)
    await stage.task(await send(stage, "bob", "echo", TEXT), status="completed")
    code, _, errors = await stage.cli(
        "tasks", "signal", waiting["task_id"], "go", **{VARIABLE: new_key()}
    )
    assert (code, "does not open" in errors) == (1, True)
    await stage.client.signal(waiting["task_id"], "go")
    await stage.task("ann-signal", status="completed")


async def test_an_event_that_cannot_be_opened_ends_the_wait_for_it(stage, world):
    app = shop.app(world)
    await stage.run(app)
    waiting = await stage.task(
        await send(stage, "ann", "late_listen", TEXT, key="k"), status="waiting"
    )
    queued = await stage.task(await send(stage, "ann", "echo", TEXT, key="k"), status="queued")
    await stage.lag_is_zero()
    journal = key_of(stage, "j", queued["task_id"])
    await stage.redis.lset(journal, 0, await stage.redis.lindex(journal, 0) + b"x")
    await stage.client.signal(waiting["task_id"], "go")
    assert (await stage.task("ann-late_listen", status="completed"))["outcome"]["output"] is None


async def test_a_piece_with_an_altered_label_stops_no_export_and_no_rebuild(stage, world):
    app = shop.app(world)
    await send(stage, "ann", "echo", "Hello")
    await stage.run(app)
    await stage.outcome()
    (piece,) = await stage.records("journals")
    headers = list((dict(piece.headers) | {"stepline-subject": b"u1:x:y"}).items())
    await stage.producer.send_and_wait(piece.topic, piece.value, b"other", headers=headers)
    assert len((await stage.client.export(user="ann"))["tasks"]) == 1
    servers, bound = stage.client._servers, App.model_validate(stage.bound(app))
    found = await survey(servers.store, await servers.reader(), bound, "a", lambda *_: None)
    assert (found["finished"], found["unreadable"]) == (1, 1)


async def test_a_key_that_a_crash_left_on_kafka_alone_is_rotated_too(
    stage, world, master_key, monkeypatch
):
    app, new, vault = shop.app(world), new_key(), stage.client._store.vault
    worker = await stage.run(app)
    await stage.task(await send(stage, "bob", "echo", TEXT), status="completed")
    label = f"{subjects.of('ann', None)}:0:00000000"
    await vault.save_keys({label: await vault.master.wrap(bytes(seals.DATA_KEY_BYTES), label)})
    await stage.task(await send(stage, "ann", "echo", TEXT), status="completed")
    await worker.stop()

    assert (await stage.cli("keys", "rotate", **{VARIABLE: f"{new},{master_key}"}))[0] == 0
    monkeypatch.setenv(VARIABLE, new)
    worker = await stage.spawn(app)
    await stage.lag_is_zero()
    await shop.rebuilt(stage, worker)
    await send(stage, "ann", "echo", TEXT, id="later")
    assert "later" in await stage.outcomes(3, seconds=20)
