"""Deciding requests in real Chromium."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.operators.console.browsing import TOKENS, USERS, desk, go, sees
from tests.support.apps import app, write_tool
from tests.support.waiting import until
from tests.support.world import DROP, calls, says

PARAMETERS = {
    "type": "object",
    "required": ["order", "amount"],
    "properties": {
        "order": {"type": "string"},
        "amount": {"type": "number", "maximum": 1000, "description": "In the order's currency."},
        "why": {"enum": ["late", "broken"]},
        "to": {"$ref": "#/$defs/Account"},
    },
    "$defs": {"Account": {"properties": {"iban": {"type": "string"}, "bic": {"type": "string"}}}},
}


def refund(name, order=None):
    arguments = {"order": order or name, "amount": 500, "to": {"iban": "NO93"}}
    return {"id": name, "do": [["refund", arguments]]}


@pytest.fixture
def inbox(stage, world, visit):
    async def with_requests(*events, **tool):
        world.routes["refund"] = {"id": "r"}
        tools = {
            "refund": write_tool(world, "refund", approval="always", parameters=PARAMETERS, **tool)
        }
        definition = app(tools, handler="tests.support.handlers:obey", event_id="/id")
        definition["console"] = {"users": USERS}
        await stage.create_topic()
        await stage.spawn(definition)
        for count, event in enumerate(events, 1) if len(events) < 10 else ():
            await stage.publish(event)
            await stage.requests(count)
        await stage.publish(*events if len(events) >= 10 else ())
        await stage.requests(len(events))
        page = await visit((await stage.serve("console", definition))[1], "approver")
        await go(page, "Inbox")
        return page

    return with_requests


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def press(page, name, text):
    await card(page, name).get_by_role("button", name=text, exact=True).click()


async def test_an_edit_outlasts_other_decisions_and_a_visit_elsewhere(inbox, stage, world):
    page = await inbox(refund("A"), refund("B"))
    await card(page, "B").get_by_text("Change the arguments").click()
    for amount, complaint in (("5,5", "takes a number"), ("5000", "maximum of 1000")):
        await card(page, "B").get_by_label("amount").fill(amount)
        await press(page, "B", "Approve")
        await sees(page, complaint)
    await expect(page.locator(".toast")).not_to_contain_text("properties")
    await card(page, "B").get_by_label("amount").fill("5")
    await card(page, "B").get_by_label("why").select_option("late")
    await card(page, "B").get_by_label("bic").fill("DNB")
    await press(page, "A", "Reject")
    await sees(page, "Rejected by the-approver", "inbox-form")
    await go(page, "B")
    await expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    await press(page, "B", "Approve")
    await stage.outcomes(2)
    to = {"iban": "NO93", "bic": "DNB"}
    assert [r.json for r in world.received] == [
        {"order": "B", "amount": 5, "to": to, "why": "late"}
    ]


async def test_two_clicks_at_any_speed_pay_once_and_nothing_moves(inbox, stage, world):
    names, gaps = "ABCDE", (0.05, 0.15, 0.4, 2.5)
    page = await inbox(*map(refund, names))
    places = [await card(page, name).bounding_box() for name in names]
    for number, gap in enumerate(gaps):
        button = card(page, names[number]).get_by_role("button", name="Approve")
        await expect(button).to_be_enabled()
        await button.hover()
        for _ in range(2):
            await page.mouse.down()
            await page.mouse.up()
            await asyncio.sleep(gap)  # A person's pace is what is tested.
        await stage.outcomes(number + 1)
    assert [request.json["order"] for request in world.received] == list("ABCD")
    await stage.publish(refund("F"))
    await expect(card(page, "F")).to_be_attached()
    await page.evaluate("scrollTo(0, 0)")
    assert [await card(page, name).bounding_box() for name in names] == places


async def test_requests_for_one_write_warn_of_it_and_each_decision_is_recorded(inbox, stage, world):
    page = await inbox(*(refund(name, "order") for name in "ABC"), business_key="arguments.order")
    await expect(card(page, "B")).to_contain_text("also in 2 other requests")
    await press(page, "A", "Approve")
    await expect(card(page, "A").get_by_role("status")).to_have_text("Approved by the-approver.")
    await expect(card(page, "C")).to_contain_text("so approving sends nothing")
    await press(page, "B", "Reject")
    await press(page, "C", "Approve")
    outcomes = await stage.outcomes(3)
    for name, verdict, ending in (("B", "rejected", "rejected"), ("C", "approved", "already_done")):
        trail = await stage.client.audit(outcomes[name]["task_id"])
        assert [(r["result"], r["by"]) for r in trail[1:]] == [
            (verdict, "the-approver"),
            (ending, None),
        ]
        await go(page, name)
        await expect(page.locator(".timeline")).to_contain_text("Nothing was sent")
        await sees(page, f"{verdict.capitalize()} by the-approver", f"task-{verdict}")
        waited = page.locator("li", has_text="by the-approver").locator(".bar")
        bar, whole = await waited.locator("i").bounding_box(), await waited.bounding_box()
        assert bar["width"] > whole["width"] / 2
        await page.go_back()
    assert len(world.received) == 1


async def test_any_request_is_found_and_decided_by_keyboard_among_colleagues(inbox, stage, world):
    page = await inbox(*(refund(f"e{n}", f"order-{n}x") for n in range(45)))
    await sees(page, "45 open")
    seen = []
    for size in (20, 20, 5):
        await expect(page.locator(".request")).to_have_count(size)
        await expect(card(page, seen[0] if seen else "none")).to_have_count(0)
        seen[:0] = await page.locator(".request").evaluate_all("all => all.map(e => e.ariaLabel)")
        if size == 20:
            await go(page, "Next page")
    assert len(set(seen)) == 45

    await page.go_back()
    here, next_one = seen[15:17]
    await card(page, here).get_by_role("link").click()
    await sees(page, "Timeline")
    await page.go_back()
    await expect(card(page, here).get_by_role("link")).to_be_focused()
    await expect(card(page, here)).to_be_in_viewport()
    scroll = await page.evaluate("scrollY")
    await stage.client.reject(
        (await stage.task(next_one))["task_id"], by="a colleague", reason="No"
    )
    await expect(card(page, next_one)).to_contain_text("Rejected by a colleague: No")
    await expect(card(page, here).get_by_role("link")).to_be_focused()
    assert await page.evaluate("scrollY") == scroll

    wanted = next(name for name in seen if name != next_one)[1:]
    await page.keyboard.type(f"/ ORDER-{wanted}x\n")
    await sees(page, "1 of 44 open match")
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    for key in ("Escape", "j", "e", "Tab", "7", "Escape", "a", "Enter"):
        await page.keyboard.press(key)
    await until(lambda: world.received)
    assert [(r.json["order"], r.json["amount"]) for r in world.received] == [
        (f"order-{wanted}x", 7)
    ]
    await expect(card(page, f"e{wanted}")).to_be_focused()


async def test_a_write_in_doubt_is_resolved_in_a_form_or_named_when_cancelled(
    inbox, stage, world, visit
):
    page = await inbox(refund("A"), refund("B"))
    world.routes["refund"] = DROP
    for name in "AB":
        await press(page, name, "Approve")
    await expect(page.get_by_role("button", name="It happened")).to_have_count(2)
    await card(page, "A").last.get_by_label("id", exact=True).fill('"r-1"')
    await sees(page, "Could arrive until", "inbox-doubt")
    await card(page, "A").last.get_by_role("button", name="It happened").click()
    assert (await stage.outcome())["status"] == "completed"

    url = page.url.partition("#")[0]
    await page.goto(f"{url}#token={TOKENS['operator']}")
    await expect(page.locator(".who")).to_contain_text("the-operator")
    await page.goto(f"{url}#/tasks/{(await stage.task('B'))['task_id']}")
    await expect(page.get_by_role("button", name="It happened")).to_be_disabled()
    await page.get_by_role("button", name="Cancel task").click()
    await sees(page, "1 write of this task may or may not have happened", "task-cancelled")


async def test_a_rerun_lists_an_earlier_write_once(stage, world, visit):
    definition = desk(world)
    await stage.publish({"id": "e", "refund": True})
    await stage.run(definition)
    await stage.client.approve((await stage.requests())[0]["task_id"], by="lead")
    await stage.lag_is_zero()
    await stage.task("e", status="completed")
    await stage.replay(definition, "--mode", "rerun", "--from", "earliest")
    world.script(calls(("refund", {"order": 2})), says("Done."))
    await stage.replay(definition, "--mode", "rerun", "--from", "earliest")
    page = await visit((await stage.serve("console", definition))[1], "approver")
    await go(page, "Inbox")
    await sees(page, 'before, with {"order":18446744073709551617,"amount":20.50}.')
    await go(page, "Replays")
    await page.locator("tbody a").first.click()
    await sees(page, "Its tasks", "rerun")
    await go(page, "e")
    await sees(page, "The task is being replayed")
