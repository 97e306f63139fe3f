import asyncio
import json
import signal

import pytest
from standardwebhooks import Webhook

from stepline import Erased, SteplineError, Unsealer
from stepline.consumers.output.outbox import Outbox
from stepline.operators.privacy import erasing
from stepline.schemas.support import clock
from stepline.schemas.wire import subjects
from tests.privacy import shop
from tests.privacy.shop import holding, in_redis, on_our_topics, send
from tests.support.waiting import until

ANN, BOB = "MARK-12-Elm-Street-Ann", "OTHER-34-Oak-Avenue-Bob"
FINISHING = ("read", "refund", "child", "file", "fail", "raise", "refuse", "changing")
WAITING = ("approved", "doubt", "signal", "listen", "sleeping_child", "job")
both_ways = pytest.mark.parametrize("is_encrypted", [True, False], ids=["encrypted", "plain"])


async def use_every_feature(stage, app, user, text):
    """Leaves tasks in every state."""
    for do in (*FINISHING, *WAITING):
        await send(stage, user, do, text)
    await stage.publish({"id": "bad", "text": text}, key="bad", **shop.as_user(user))
    await stage.publish(text.encode(), key="bad", **shop.as_user(user))
    for do in FINISHING:
        await stage.task(f"{user}-{do}", lambda task: task["outcome"] and not task["owner"])
    waiting = {do: await stage.task(f"{user}-{do}", status="waiting") for do in WAITING}
    await stage.task(f"{user}-doubt", lambda task: task["requests"])
    await send(stage, user, "echo", text, key=f"{user}-approved")
    await stage.task(f"{user}-echo", status="queued")
    await stage.client.signal(waiting["signal"]["task_id"], "other", text)
    await send(stage, user, "answer", text, key=f"{user}-listen")
    await stage.task(f"{user}-listen", status="completed")


async def call_back(stage, url, user, text):
    body, now = json.dumps({"id": f"{user}-job", "text": text}), clock.now()
    headers = {"webhook-id": "1", "webhook-timestamp": str(int(now.timestamp()))}
    headers["webhook-signature"] = Webhook(shop.SECRET).sign("1", now, body)
    assert (await stage.http.post(f"{url}/jobs/job", content=body, headers=headers)).is_success
    await stage.task(f"{user}-job", status="completed")


async def all_that_is_shown(stage, app, console, task_ids):
    """What commands, routes and replays give."""
    client, shown = stage.client, {}
    shadow = await stage.replay(app, "--agent", "a", "--mode", "shadow", "--from", "earliest")
    replays = [replay["id"] for replay in await console("replays")]
    letters = [f"a:0:{n}" for n in range(len(await stage.records("dead-letters")))]
    paths = ["agents", "tasks?limit=1000", "inbox", "requests", "letters", "dead-letters"]
    paths += [f"tasks/{t}{more}" for t in task_ids for more in ("", "/audit", "/diagnosis")]
    paths += [f"dead-letters/{x}" for x in letters] + [f"replays/{r}?limit=1000" for r in replays]
    for path in [*paths, "events?search=bad", "contracts"]:
        shown[path] = json.dumps(await console(path))
    shown["export"] = json.dumps([await client.export(user=user) for user in ("ann", "bob")])
    return shown | {"shadow": json.dumps(shadow)}


@pytest.mark.long
@both_ways
async def test_an_erased_customer_stays_erased_and_another_stays_whole(stage, world, is_encrypted):
    token = {"token": "t" * 24, "roles": ["operator"]}
    app = shop.app(world, console={"users": {"op": token}})
    worker = await stage.spawn(app, STEPLINE_LOG_LEVEL="debug")
    (ingest, hooks), (server, url) = await asyncio.gather(
        stage.serve("ingest", app), stage.serve("console", app)
    )

    async def console(path):
        headers = {"Authorization": f"Bearer {token['token']}"}
        return (await stage.http.get(f"{url}/api/{path}", headers=headers)).json()

    for user, text in (("ann", ANN), ("bob", BOB)):
        await use_every_feature(stage, app, user, text)
        await call_back(stage, hooks, user, text)
    await stage.replay(app, "--agent", "a", "--mode", "rerun", "--from", "0", "--key", "ann-read")
    task_ids = [task["task_id"] for task in await stage.client.tasks(limit=1000)]
    before = await all_that_is_shown(stage, app, console, task_ids)
    assert {"export", "inbox", "letters"} <= set(holding(ANN, before))
    assert any(path.startswith("replays/") for path in holding(ANN, before))

    stored = await in_redis(stage) | await on_our_topics(stage)
    logs = {process.log.name: process.log.read_text() for process in (worker, ingest, server)}
    if is_encrypted:
        assert holding(ANN, stored | logs) == []
    else:  # So the search can find it.
        assert len(holding(ANN, stored)) > 20
        assert holding(ANN, logs)

    await stage.client.pause("a", by="op")
    await stage.held_up("paused")
    await worker.logs("paused")
    await send(stage, "ann", "unread", ANN)
    receipt = await stage.client.erase(user="ann", by="op")
    await stage.client.resume("a", by="op")
    assert (receipt["unfinished_tasks"], receipt["business_keys"]) == (6, 2)
    assert [write["tool"] for write in receipt["writes_in_doubt"]] == ["doubt"]
    assert receipt["data_keys"] == is_encrypted
    assert ("Encryption is off" in str(receipt["remains"])) != is_encrypted
    (audited,) = (m for m in await stage.messages("audit") if m["action"] == "erasure")
    assert audited["receipt"] == receipt
    outcomes = await stage.outcomes()
    assert {outcomes[f"ann-{do}"]["cause"] for do in ("approved", "signal", "echo")} == {"erased"}

    async def check(number):
        await send(stage, "eve", "refund", "x", id=f"again{number}", order="ann-refund")
        await send(stage, "eve", "doubt", "x", id=f"doubt{number}", order="ann-doubt")
        for name in ("again", "doubt"):
            task = await stage.task(f"{name}{number}", status="completed")
            assert task["outcome"]["output"] == "erased"
        for mode in ("recover", "rerun"):
            only = ("--key", "ann-refund") if mode == "rerun" else ()
            report = await stage.replay(app, "--agent", "a", "--mode", mode, "--from", "0", *only)
            assert report["plan"]["to_run"] == 0
        await stage.client.redrive(agent="a", cause="not_json", by="op")
        shown = await all_that_is_shown(stage, app, console, task_ids)
        assert holding(ANN, shown | await in_redis(stage)) == []
        assert {"export", "inbox", "letters"} <= set(holding(BOB, shown))
        assert (len(world.at("refund")), len(world.at("doubt"))) == (2, 2)
        with pytest.raises(SteplineError, match="No task"):
            await stage.client.find("ann-unread")
        with pytest.raises(Erased):
            await stage.client.retry(outcomes["ann-fail"]["task_id"], by="op")

    await check(1)
    await shop.rebuilt(stage, worker)
    await check(2)

    if is_encrypted:
        async with Unsealer() as unsealer:
            assert (await unsealer.unseal(outcomes["bob-read"]))["output"] == {"id": BOB}
            with pytest.raises(Erased):
                await unsealer.unseal(outcomes["ann-read"])
        latest = {r.key.decode(): r.value for r in await stage.records("keys", "stepline")}
        assert [v for k, v in latest.items() if k.startswith(f"key:{receipt['subject']}")] == [None]
    await stage.client.approve((await stage.task("bob-approved"))["task_id"], by="op")
    assert (await stage.task("bob-approved", status="completed"))["outcome"]["output"] == {
        "id": BOB
    }
    await send(stage, "ann", "recall", "new", key="ann-read")
    assert (await stage.task("ann-recall", status="completed"))["outcome"]["output"] == []
    ends = [
        (m["task_id"], m["generation"], json.dumps(m)) for m in await stage.messages("outcomes")
    ]
    assert len(set(ends)) == len({end[:2] for end in ends})


@both_ways
async def test_a_user_reaches_the_memories_they_wrote_and_a_key_its_tasks_without_a_user(
    stage, world, is_encrypted
):
    await stage.run(shop.app(world))
    for user, text in (("ann", ANN), ("bob", BOB), (None, "anonymous")):
        await send(stage, user, "echo", text, key="room")
    await send(stage, "bob", "remember", "late", key="room")
    waiting = await stage.task("bob-remember", status="waiting")

    assert (await stage.client.erase(user="ann", by="op"))["memories"] == 1
    # Bob's task read the memory before the erasure, and must not write it back.
    await stage.client.signal(waiting["task_id"], "go")
    await send(stage, "bob", "recall", "after", key="room")
    await send(stage, "di", "recall", "later", key="room")
    assert (await stage.task("di-recall", status="completed"))["outcome"]["output"] == ["after"]

    receipt = await stage.client.erase(key="room", by="op")
    assert (receipt["finished_tasks"], receipt["memories"]) == (1, 1)
    assert "Erase those 2 users too" in receipt["remains"][0]
    assert (await stage.task("None-echo"))["outcome"] is None
    assert (await stage.task("bob-echo"))["outcome"]["output"] == BOB
    await send(stage, "cy", "recall", "last", key="room")
    assert (await stage.task("cy-recall", status="completed"))["outcome"]["output"] == []


@pytest.mark.parametrize("stage_name", ["_end", "_erase_shared", "_blank_memory", "_destroy_keys"])
async def test_an_erasure_that_is_cut_off_is_finished_by_the_next(
    stage, world, monkeypatch, stage_name
):
    worker = await stage.run(app := shop.app(world))
    await send(stage, "ann", "doubt", ANN)
    await stage.requests()
    await worker.stop()

    async def die_quietly(*_):
        raise SteplineError("cut off")

    with monkeypatch.context() as patch:
        patch.setattr(erasing._Eraser, stage_name, die_quietly)
        with pytest.raises(SteplineError, match="cut off"):
            await stage.client.erase(user="ann", by="op")
    assert ANN not in json.dumps([await stage.task("ann-doubt"), await stage.client.requests()])

    receipt = await stage.client.erase(user="ann", by="op")
    assert [write["tool"] for write in receipt["writes_in_doubt"]] == ["doubt"]
    assert receipt["data_keys"] == 1
    (outcome,) = await stage.messages("outcomes")
    assert (outcome["status"], outcome["cause"]) == ("cancelled", "erased")
    await stage.run(app)
    await send(stage, "bob", "doubt", "x", order="ann-doubt", key="ann-doubt")
    assert (await stage.task("bob-doubt", status="completed"))["outcome"]["output"] == "erased"


@both_ways
async def test_a_frozen_worker_brings_nothing_back(stage, world, is_encrypted, monkeypatch):
    monkeypatch.setattr(erasing, "_CALLS_IN_FLIGHT_SECONDS", 0)
    app = shop.app(world)
    world.routes["refund"] = lambda request: world.held({"id": ANN})
    worker = await stage.spawn(app)
    await send(stage, "ann", "refund", ANN)
    await until(lambda: world.at("refund"))
    worker.signal(signal.SIGSTOP)
    world.released.set()

    receipt = await stage.client.erase(user="ann", by="op")
    worker.signal(signal.SIGCONT)
    await stage.lag_is_zero()

    assert [write["tool"] for write in receipt["writes_in_doubt"]] == ["refund"]
    assert holding(ANN, await in_redis(stage)) == []
    assert [m["status"] for m in await stage.messages("outcomes")] == ["cancelled"]


async def test_a_business_key_that_was_never_sent_is_free_again(stage, world):
    app = shop.app(world)
    answer, world.routes["refund"] = world.routes["refund"], shop.status(429, retry_after="600")
    worker = await stage.run(app)
    await send(stage, "ann", "refund", ANN)
    await stage.task("ann-refund", status="waiting")
    await worker.stop()
    await stage.client.erase(user="ann", by="op")
    async for hold in stage.redis.scan_iter(f"stepline:{{{stage.namespace}:quota*", 5000):
        await stage.redis.delete(hold)

    world.routes["refund"] = answer
    await stage.run(app)
    await send(stage, "bob", "refund", BOB, order="ann-refund")
    assert (await stage.task("bob-refund", status="completed"))["outcome"]["output"] == {"id": BOB}


async def test_the_command_shows_its_plan_and_asks(stage, world):
    await stage.run(shop.app(world))
    await stage.task(await send(stage, "ann", "echo", ANN), status="completed")

    code, output, _ = await stage.cli("erase", "--user", "ann", stdin=b"n\n")
    assert (code, "finished tasks    1" in output) == (1, True)
    assert ANN in (await stage.cli("export", "--user", "ann"))[1]
    assert (await stage.cli("erase", "--user", "ann", "--key", "k", "--yes"))[0] == 2

    code, output, _ = await stage.cli("erase", "--user", "ann", "--yes")
    assert (code, output.startswith("Receipt u")) == (0, True)
    exported = json.loads((await stage.cli("export", "--user", "ann"))[1])
    assert (exported["tasks"], exported["outcomes"], bool(exported["erased_at"])) == ([], [], True)


@both_ways
async def test_a_write_to_the_memory_during_the_erasure_keeps_nothing(
    stage, world, is_encrypted, monkeypatch
):
    await stage.run(shop.app(world))
    await stage.task(await send(stage, "ann", "echo", ANN, key="room"), status="completed")
    usual, others = Outbox.memory, ["bob"]

    async def write_meanwhile(outbox, key, seal, stored):
        if b'"data"' not in stored and others:
            await stage.task(
                await send(stage, others.pop(), "echo", BOB, key="room"), status="completed"
            )
        await usual(outbox, key, seal, stored)

    monkeypatch.setattr(Outbox, "memory", write_meanwhile)
    await stage.client.erase(user="ann", by="op")
    await send(stage, "cy", "recall", "", key="room")
    assert (await stage.task("cy-recall", status="completed"))["outcome"]["output"] == []


async def test_erasing_a_user_who_only_read_a_memory_leaves_it(stage, world):
    app = shop.app(world)
    rule = 'event.do == "recall" ? memory.seen : memory.seen + [event.text]'
    app["agents"]["a"]["memory"]["each_task"] = {"seen": rule}
    await stage.run(app)
    await send(stage, "ann", "echo", ANN, key="room")
    await stage.task(await send(stage, "bob", "recall", "", key="room"), status="completed")
    await stage.client.erase(user="bob", by="op")
    await send(stage, "cy", "recall", "", key="room")
    assert (await stage.task("cy-recall", status="completed"))["outcome"]["output"] == [ANN]


async def test_business_keys_outlive_a_lost_redis_amid_an_erasure(stage, world, monkeypatch):
    worker = await stage.spawn(shop.app(world))
    await stage.task(await send(stage, "ann", "refund", ANN), status="completed")
    await stage.lag_is_zero()
    with monkeypatch.context() as patch:
        patch.setattr(erasing._Eraser, "_erase_shared", None)
        with pytest.raises(TypeError):
            await stage.client.erase(user="ann", by="op")
    await shop.rebuilt(stage, worker)
    await send(stage, "bob", "refund", BOB, order="ann-refund")
    assert (await stage.task("bob-refund", status="completed"))["outcome"]["output"] == "erased"


@pytest.mark.parametrize("do", ["approved", "refund"], ids=["waiting", "running"])
async def test_the_task_that_an_erasure_lets_start_finds_no_memory(stage, world, monkeypatch, do):
    monkeypatch.setattr(erasing, "_CALLS_IN_FLIGHT_SECONDS", 0.5)
    app = shop.app(world)
    world.routes["refund"] = lambda _: world.held({"id": "x"})
    await stage.run(app)
    await stage.task(
        await send(stage, "ann", do, ANN, key="room"), lambda task: task["step"] == "echo"
    )
    await send(stage, "bob", "recall", BOB, key="room")
    await stage.client.erase(user="ann", by="op")
    world.released.set()
    assert (await stage.task("bob-recall", status="completed"))["outcome"]["output"] == []
    assert (await stage.outcomes(2))[f"ann-{do}"]["cause"] == "erased"


async def test_a_namespace_in_which_nothing_has_run_is_named_as_the_cause(stage):
    code, _, errors = await stage.cli("erase", "--user", "ann", "--plan")
    assert (code, "STEPLINE_NAMESPACE" in errors) == (1, True)


async def test_an_event_from_before_an_erasure_gives_its_subject_no_new_key(stage, world):
    worker = await stage.run(shop.app(world))
    await stage.task(await send(stage, "ann", "echo", ANN), status="completed")
    await worker.stop()
    await send(stage, "ann", "recall", ANN)
    await stage.client.erase(user="ann", by="op")
    await send(stage, "bob", "echo", BOB)
    await stage.run(shop.app(world))
    await stage.task("bob-echo", status="completed")
    await stage.lag_is_zero()
    records = stage.client._store.vault.records
    assert (await records.get(subjects.of("bob", None))).current_key
    assert not (await records.get(subjects.of("ann", None))).current_key
