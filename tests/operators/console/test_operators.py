"""An operator's pages in real Chromium."""

import json
import re
import signal
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from stepline.schemas.support import clock
from tests.agents.relatives.programs import does, team
from tests.operators.console.browsing import TOKENS, USERS, desk, go, sees
from tests.support.waiting import until
from tests.support.world import status


def tickets(*numbers):
    return ({"id": f"e{n}"} for n in numbers)


@pytest.fixture
def console(stage, visit):
    async def opened(definition, name, **options):
        page = await visit((await stage.serve("console", definition))[1], "operator", **options)
        await go(page, name)
        return page

    return opened


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).first.click()


async def test_a_shadow_run_compares_the_chosen_version_and_adds_its_cost(stage, world, console):
    old = desk(world, model={"prices": {"input": 1000, "output": 0}})
    model = {"name": "openai:new", "prices": {"input": 2000, "output": 0}}
    new = desk(world, instructions="Be kind.", model=model)
    await stage.publish(*tickets(1, 2))
    await stage.spawn(old)
    await stage.lag_is_zero()
    shadow = stage.command("run", stage.app_file(new), "--only-shadow")
    await shadow.logs("started")
    (version,) = shadow.lines("started")[0]["versions"].values()
    page = await console(old, "Replays")
    await expect(page.get_by_label("Version")).to_contain_text("(deployed)")
    await expect(page.get_by_label("Version")).to_have_value(version)
    await press(page, "Show plan")
    await expect(page.locator("dd", has_text=version)).to_be_visible()
    await press(page, "Start")
    await expect(page.locator("pre.good")).to_have_text(['"Sorry about that!"'] * 2)
    await expect(page.locator("dd", has_text=version).first).to_be_visible()
    await go(page, "Costs")
    await sees(page, "$1.08", "costs-priced")
    await expect(page.locator("section", has_text="Agents by model")).to_contain_text("$0.7200")

    await go(page, "Replays")
    await page.get_by_label("Version").select_option(index=1)
    await press(page, "Show plan")
    await press(page, "Start")
    await sees(page, "so it was compared with itself")

    arguments = ("--mode", "shadow", "--from", "earliest", "--yes", "--fail-on-change")
    codes = [(await stage.cli("replay", stage.app_file(d), *arguments))[0] for d in (old, new)]
    assert codes == [0, 1]
    await stage.replay(desk(world, instructions="Nobody runs this."), *arguments[:4], "--detach")
    await go(page, "Replays")
    await page.locator("tbody a").first.click()
    await sees(page, "No worker runs version")


async def test_a_plan_is_in_local_time_and_starts_as_it_was_shown(stage, world, console):
    definition, now = desk(world), datetime.now(ZoneInfo("America/New_York"))
    for number, hours in enumerate((50, 7, 3, 2)):
        at = int((now - timedelta(hours=hours)).timestamp() * 1000)
        await stage.publish(*tickets(number), timestamp_ms=at)
    await stage.run(definition)
    await stage.lag_is_zero()
    page = await console(definition, "Replays", timezone_id="America/New_York", locale="en-GB")
    await page.get_by_label("Mode").select_option("rerun")
    await page.get_by_label("From").fill(f"{now - timedelta(hours=4):%Y-%m-%d %H:%M}")
    await press(page, "Show plan")
    await sees(page, "2 tasks, about")
    await sees(page, f"{now - timedelta(hours=4):%H:%M}:00 to latest")
    await page.get_by_label("From").fill("")
    await press(page, "Show plan")
    await sees(page, "4 tasks, about")
    await stage.publish(*tickets(*range(4, 19)))
    await stage.lag_is_zero()
    await stage.client.pause("a", by="the lead", reason="A bad deploy")
    await stage.held_up("the lead")
    await press(page, "Start")
    await sees(page, "the lead has paused the agent: A bad deploy")
    await stage.client.resume("a", by="the lead")
    await sees(page, "4 / 4")


async def test_a_task_says_who_holds_it_and_what_is_pending(stage, world, console):
    definition = desk(world)
    await stage.publish({"id": "e", "refund": True})
    worker = await stage.run(definition)
    (request,) = await stage.requests()
    await worker.stop()
    await stage.client.pause("a", by="the lead", reason="A bad deploy")
    await stage.client.approve(request["task_id"], by="a colleague")
    page = await console(definition, "Tasks")
    await go(page, "e")
    await sees(page, "the lead has paused the agent: A bad deploy")
    await sees(page, "No worker is running")
    await sees(page, "Approved by a colleague. A worker has yet to act on it.")
    await press(page, "Cancel task")
    await sees(page, "the-operator has asked to cancel it: Not now", "task-held")
    assert not re.search("free slot|`stepline", await page.locator("main").inner_text())


async def test_a_task_says_what_it_waits_for_and_links_its_relatives(stage, console):
    definition = team() | {"console": {"users": USERS}}
    child = does("child", ["signal", "paid", None])
    await stage.publish(does("e", ["next", None], ["delegate", "b", child]), key="k")
    await stage.run(definition)
    page = await console(definition, "Tasks")
    await go(page, "e")
    await sees(page, "waiting for the next event of its key")
    await stage.publish(does("answer"), key="k")
    await sees(page, "waiting for the signal 'paid'", "task-parent")
    await page.locator("tbody a").click()
    await sees(page, "Parent")
    url, login = page.url.replace("#", "api"), {"Authorization": f"Bearer {TOKENS['operator']}"}
    await stage.http.post(f"{url}/signal", json={"name": "paid", "data": 7}, headers=login)
    await stage.outcome()
    await page.goto(f"{page.url.rpartition('/')[0]}/{(await stage.task('answer'))['task_id']}")
    await sees(page, "It joined the task")
    await page.locator("dt:text-is('Joined') + dd a").click()
    await sees(page, "The child is completed.")


async def test_what_has_been_retried_is_no_longer_shown_as_broken(stage, world, console):
    definition, world.routes["crm"] = desk(world), status(200, {"tier": 1})
    await stage.publish(*tickets(1, 2, 3))
    await stage.run(definition)
    await stage.outcomes(3)
    world.routes["crm"] = {"plan": "gold"}
    page = await console(definition, "Tasks")
    await go(page, "e1")
    await expect(page.locator(".notice", has_text="could not be confirmed").first).to_be_visible()
    await press(page, "Retry")
    await expect(page.locator("h1 + .badge")).to_have_text("completed")
    await expect(page.locator(".notice")).to_have_count(0)
    await go(page, "Contracts")
    await sees(page, "2 affected")
    await press(page, "Retry affected tasks")
    await sees(page, "0 affected")


async def test_lists_have_pages_and_a_search_says_why_an_event_has_no_task(stage, world, console):
    definition = desk(world, filter="!has(event.spam)", keep_journal_seconds=3600)
    await stage.publish(*tickets(*range(60)), {"id": "junk", "spam": True})
    await stage.publish(*(b"broken %d" % n for n in range(55)))
    worker = await stage.run(definition)
    await stage.lag_is_zero()
    await worker.stop()
    await stage.publish({"id": "late"})
    page = await console(definition, "Tasks")
    await expect(page.locator("tbody tr")).to_have_count(50)
    seen = await page.locator("tbody a").all_inner_texts()
    await go(page, "Next page")
    await expect(page.locator("tbody tr")).to_have_count(10)
    assert len({*seen, *await page.locator("tbody a").all_inner_texts()}) == 60
    answers = {
        " e7 ": "completed",
        "junk": "filter passes it over",
        "late": "no worker has started",
    }
    for text, answer in (answers | {"broken 54": "It is a dead letter"}).items():
        await page.get_by_role("searchbox").fill(text)
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await expect(page.locator("tbody")).to_contain_text(answer)
    await page.goto(page.url.partition("?")[0] + "?agent=mistyped")
    await sees(page, "No agent is called")
    await expect(page.get_by_role("searchbox")).to_be_visible()

    await go(page, "Dead letters")
    await sees(page, "55 open")
    await go(page, "Next page")
    await expect(page.get_by_role("button", name="Dismiss", exact=True)).to_have_count(5)
    await page.get_by_role("button", name="Dismiss", exact=True).first.dblclick()
    await sees(page, "54 open", "dead-letters-paged")
    await page.locator("tbody a").nth(1).click()
    await sees(page, "dismissed by the-operator", "dead-letter")
    assert (await stage.cli("dead-letters", "dismiss", "--cause", "not_json"))[
        1
    ] == "Dismissed 54.\n"
    await go(page, "Dead letters")
    await sees(page, "No dead letters")


async def test_a_task_that_has_left_redis_keeps_its_key_and_time_in_the_list(stage, world):
    await stage.publish(*tickets(1), key="4711")
    await stage.run(desk(world, keep_journal_seconds=0.001))
    await stage.lag_is_zero()
    (task,) = await stage.client.search("4711")
    assert (task["event_id"], task["key"], bool(task["updated_at"])) == ("e1", "4711", True)


async def test_a_login_proxy_names_the_user_and_may_name_another(stage, world, visit):
    definition = desk(world)
    definition["console"]["proxy"] = {"header": "X-User", "addresses": ["127.0.0.1"]}
    await stage.publish({"id": "e", "refund": True})
    await stage.run(definition)
    (request,) = await stage.requests()
    _, url = await stage.serve("console", definition)
    page = await visit(url, None, extra_http_headers={"X-User": "the-viewer"})
    await expect(page.locator(".who")).to_have_text("the-viewer")
    await page.set_extra_http_headers({"X-User": "the-approver"})
    await go(page, "Inbox")
    await expect(page.locator(".who")).to_have_text("the-approver")
    await press(page, "Approve")
    await stage.outcome()
    assert "the-approver" in [row["by"] for row in await stage.client.audit(request["task_id"])]


async def test_costs_are_counted_on_the_day_on_which_a_task_ends(stage, world, monkeypatch):
    await stage.publish(*tickets(1))
    await stage.run(desk(world, model={"prices": {"input": 1000, "output": 0}}))
    await stage.lag_is_zero()
    midnight = (
        clock.from_text((await stage.outcome())["finished_at"]) // 86_400_000 + 1
    ) * 86_400_000
    found = []
    for now in (midnight - 1, midnight):
        with monkeypatch.context() as patch:
            patch.setattr(clock, "now_ms", lambda now=now: now)
            report = await stage.client.costs(days=1)
        found.append((report["to"], report["total"]["cost"], report["total"]["before"]["cost"]))
    days = [clock.to_text(at)[:10] for at in (midnight - 1, midnight)]
    assert found == [(days[0], 0.18, 0), (days[1], 0, 0.18)]


@pytest.mark.xdist_group("own servers")
async def test_a_frozen_server_and_a_lost_console_are_told_in_words(
    own_servers, new_stage, world, visit
):
    stage = await new_stage(own_servers.environment)
    await stage.create_topic()
    worker = await stage.run(definition := desk(world))
    await until(stage.client.agents)
    await worker.stop()
    process, url = await stage.serve("console", definition)
    page = await visit(url, "operator")
    for name, server in (("Dead letters", own_servers.kafka), ("Contracts", own_servers.redis)):
        server.child.process.send_signal(signal.SIGSTOP)
        try:
            await go(page, name)
            await sees(page, "Loading…")
            if name == "Contracts":
                await sees(page, "Redis does not answer")
        finally:
            server.child.process.send_signal(signal.SIGCONT)
        await sees(page, re.compile("No dead letters|No tool has replied"))
    await go(page, "Overview")
    await sees(page, "reads")
    process.stop(0)
    await sees(page, "cannot be reached")
    await sees(page, "reads")


async def test_an_operator_exports_a_customer_and_erases_them(stage, world, console):
    await stage.publish(*tickets(1), key="k", headers=[("stepline-user", b"<b>ann</b>")])
    await stage.run(app := desk(world))
    await stage.lag_is_zero()
    page = await console(app, "Privacy")
    await page.get_by_label("Name").fill("<b>ann</b>")
    await press(page, "Look up")
    await sees(page, "Held on the user <b>ann</b>")
    async with page.expect_download() as download:
        await press(page, "Export")
    (task,) = json.loads((await (await download.value).path()).read_text())["tasks"]
    await press(page, "Erase")
    await sees(page, "Receipt")
    assert (await stage.client.task(task["task_id"]))["journal"] == []
