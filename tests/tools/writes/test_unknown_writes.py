import asyncio

import pytest

from stepline import CallContext, SteplineError, tool
from stepline.schemas.support import clock
from tests.support.apps import app, model_app, read_tool, write_tool
from tests.support.handlers import obey
from tests.support.waiting import until
from tests.support.world import DROP, calls, in_turn, says, status

QUICK = {"send_within_seconds": 0.5, "settle_seconds": 0.1}
REFUND = {"id": "e", "do": [["refund", {"order": "A"}]]}


async def start(stage, world, *events, execution=QUICK, **options):
    tools = {"refund": write_tool(world, "refund", **options), "find": read_tool(world, "find")}
    await stage.publish(*(events or [REFUND]))
    return await stage.run(app(tools, execution, handler=obey, event_id="/id"))


@pytest.mark.parametrize("fault", ["timeout", "500", "503", "redirect", "contract", "not JSON"])
async def test_an_unknown_result_goes_to_a_person_and_never_to_the_model(stage, world, fault):
    world.routes["refund"] = {
        "timeout": lambda _: world.held({}),
        "500": status(500),
        "503": status(503),
        "redirect": status(303, location="/refund"),
        "contract": {"renamed_id": "r"},
        "not JSON": b"<html>",
    }[fault]
    world.script(calls(("refund", {})), says("done"))
    await stage.publish({})
    await stage.run(model_app(world, {"refund": write_tool(world, "refund", timeout_seconds=1)}))
    (request,) = await stage.requests()
    assert len(world.at("model")) == 1
    with pytest.raises(SteplineError, match="could still arrive"):
        await stage.client.resolve(request["task_id"], by="ops", happened=False)
    with pytest.raises(SteplineError, match="required property"):
        await stage.client.resolve(request["task_id"], by="ops", happened=True, result={})
    await stage.client.resolve(request["task_id"], by="ops", happened=True, result={"id": "r9"})
    await stage.outcome()
    assert world.at("model")[1].results == [{"status": "ok", "data": {"id": "r9"}}]
    assert len(world.at("refund")) == 1


@pytest.mark.parametrize("code", [401, 429])
async def test_a_write_that_was_turned_away_is_sent_again(stage, world, code):
    world.routes["refund"] = in_turn(status(code), {"id": "r"})
    await start(stage, world)
    assert (await stage.outcome())["output"] == [{"id": "r"}]


async def test_a_refusal_is_a_known_result(stage, world):
    world.routes["refund"] = status(422)
    await start(stage, world)
    outcome = await stage.outcome()
    assert (outcome["cause"], outcome["unknown_writes"], len(world.received)) == ("refused", [], 1)


async def test_an_idempotent_write_is_resent_under_the_same_key(stage, world):
    world.routes["refund"] = in_turn(DROP, status(409), {"id": "r"})
    await start(stage, world, idempotent=True)
    assert (await stage.outcome())["output"] == [{"id": "r"}]
    assert len({request.headers["X-Idempotency-Key"] for request in world.received}) == 1


@pytest.mark.parametrize(
    ("replies", "options", "sent"),
    [
        ([status(500)], {}, 3),
        ([DROP, status(404)], {}, 2),
        ([DROP], {"idempotent_for_seconds": 0.4}, 1),
    ],
    ids=["retries spent", "the resend is refused", "the key is too old"],
)
async def test_resending_ends_with_a_person(stage, world, replies, options, sent):
    world.routes["refund"] = in_turn(*replies)
    await start(stage, world, idempotent=True, **options)
    await stage.requests()
    assert len(world.received) == sent


LOOKUP = {"tool": "find", "arguments": {"key": "idempotency_key"}, "absent_status": 404}


async def test_a_lookup_that_finds_the_write_supplies_its_result(stage, world):
    world.routes |= {"refund": DROP, "find": {"items": [{"id": "found"}]}}
    lookup = LOOKUP | {"found": "size(result.items) > 0", "result": "result.items[0]"}
    await start(stage, world, lookup=lookup)
    assert (await stage.outcome())["output"] == [{"id": "found"}]
    write, search = world.received
    assert search.query["key"] == write.headers["X-Idempotency-Key"]


async def test_a_lookup_is_believed_to_say_no_only_after_the_write_has_settled(stage, world):
    world.routes |= {"refund": in_turn(DROP, {"id": "second"}), "find": status(404)}
    await start(stage, world, lookup=LOOKUP, execution=QUICK | {"settle_seconds": 1})
    assert (await stage.outcome())["output"] == [{"id": "second"}]
    assert world.at("find")[-1].at - world.at("refund")[0].at >= 1


async def test_a_write_that_shows_up_late_is_not_sent_again(stage, world):
    world.routes |= {"refund": DROP, "find": in_turn(status(404), {"id": "late"})}
    await start(stage, world, lookup=LOOKUP)
    assert (await stage.outcome())["output"] == [{"id": "late"}]
    assert len(world.at("refund")) == 1


async def test_a_failing_lookup_asks_a_person(stage, world):
    world.routes |= {"refund": DROP, "find": status(400)}
    await start(stage, world, lookup=LOOKUP)
    assert "lookup failed" in (await stage.requests())[0]["reason"]


async def test_a_python_write_gets_its_key_and_is_not_repeated_if_its_result_is_nan(stage):
    keys = []

    @tool(effect="write", approval="never", idempotent=True)
    def refund(order: str, context: CallContext) -> float:
        keys.append(context.idempotency_key)
        return float("nan")

    await stage.publish(REFUND)
    await stage.run(app({"refund": refund}, handler=obey))
    (request,) = await stage.requests()
    assert keys == [request["idempotency_key"]]


def refunds(*amounts):
    return [
        {"id": n, "do": [["refund", {"order": "A", "amount": a}]]} for n, a in enumerate(amounts)
    ]


async def test_events_that_ask_for_the_same_refund_make_one_across_agents(stage, world):
    world.routes["refund"] = lambda _: world.held({"id": "only"})
    tools = {"refund": write_tool(world, "refund", business_key="arguments.order")}
    definition = app(tools, handler=obey, event_id="/id")
    definition["agents"]["b"] = definition["agents"]["a"]
    await stage.publish(*refunds(10, 11, 12))
    await stage.run(definition)

    async def others_wait():
        return len(await stage.client.tasks(status="waiting")) == 5

    await until(others_wait)
    world.released.set()
    outcomes = await asyncio.gather(stage.outcomes(3), stage.outcomes(3, agent="b"))
    assert [o["output"] for found in outcomes for o in found.values()] == [[{"id": "only"}]] * 6
    assert len(world.received) == 1


async def test_a_refused_write_frees_its_business_key(stage, world):
    world.routes["refund"] = in_turn(status(422), {"id": "r"})
    await start(stage, world, *refunds(999, 10), business_key="arguments.order")
    outcomes = await stage.outcomes(2)
    assert sorted(outcome["status"] for outcome in outcomes.values()) == ["completed", "failed"]
    assert await stage.records("approvals") == []


async def test_a_business_key_in_doubt_passes_on_with_the_arguments_that_were_sent(stage, world):
    world.routes["refund"] = in_turn(DROP, {"id": "r"})
    first, *others = refunds(10, 20, 30)
    await start(stage, world, first, business_key="arguments.order")
    for count, event in enumerate(others, 1):
        await stage.client.cancel((await stage.requests())[0]["task_id"], by="ops")
        assert all(o["unknown_writes"] for o in (await stage.outcomes(count)).values())
        await stage.publish(event)
    (request,) = await stage.requests()
    assert (request["event_id"], request["arguments"]["amount"]) == ("2", 10)
    assert len(world.received) == 1

    await until(lambda: clock.now_ms() > clock.from_text(request["settles_at"]))
    await stage.client.resolve(request["task_id"], by="ops", happened=False)
    await stage.outcomes(3)
    assert [sent.json["amount"] for sent in world.received] == [10, 30]


async def test_a_business_key_is_the_same_however_its_number_is_spelt(stage, world):
    world.routes["refund"] = {"id": "r"}
    events = [{"id": n, "do": [["refund", {"order": o}]]} for n, o in enumerate([7, 7.0, "7"])]
    await start(stage, world, *events, business_key="arguments.order")
    await stage.outcomes(3)
    assert len(world.received) == 1


async def test_a_failing_sibling_neither_cuts_a_write_off_nor_hides_its_doubt(stage, world):
    world.routes |= {"refund": lambda _: world.held(DROP), "note": status(400)}

    async def handle(task):
        async with asyncio.TaskGroup() as group:
            for name in ("note", "refund"):
                group.create_task(task.call(name))

    await stage.publish({"id": "e"})
    tools = {name: write_tool(world, name) for name in world.routes}
    await stage.run(app(tools, handler=handle, event_id="/id"))
    await stage.task("e", lambda task: task["step"] and world.at("refund"))
    world.released.set()
    (request,) = await stage.requests()
    assert "connection" in request["reason"]
    await stage.client.resolve(request["task_id"], by="ops", happened=True, result={"id": "r"})
    outcome = await stage.outcome()
    assert (outcome["cause"], outcome["unknown_writes"], len(world.received)) == ("refused", [], 2)
