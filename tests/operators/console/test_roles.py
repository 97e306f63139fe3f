"""The console in real Chromium, and its guards."""

import signal

from playwright.async_api import expect

from stepline.operators.console.api import OPERATIONS
from tests.operators.console.browsing import MARKUP, TOKENS, USERS, desk, go, sees
from tests.support.waiting import until
from tests.support.world import status


async def test_from_a_tickets_key_to_its_crash_and_its_timeout(stage, world, visit):
    definition = desk(world)
    world.routes["crm"] = lambda _: world.held({})
    await stage.publish({"id": "message-1", "text": MARKUP}, key="4711")
    worker = await stage.spawn(definition)
    await until(lambda: world.at("crm"))
    worker.signal(signal.SIGKILL)
    page = await visit((await stage.serve("console", definition))[1], "viewer")
    await stage.spawn(definition)
    await expect(page.get_by_role("link", name="1 done in last minute")).to_be_visible()
    await sees(page, "working", "overview")

    await go(page, "Tasks")
    await expect(page.get_by_role("searchbox")).to_be_focused()
    await page.keyboard.type("4711\n")
    await page.wait_for_url("**search=4711")
    await sees(page, "message-1", "tasks")
    await go(page, "message-1")
    await sees(page, "Its worker had stopped")
    await page.locator("summary", has_text="Round 1, crm").click()
    await sees(page, "What the model was shown")
    await sees(page, "timed out", "task")
    await sees(page, "<b>Charged twice</b>")
    assert (await page.locator("main img").count(), await page.title()) == (0, "Tasks · Stepline")
    await go(page, "Costs")
    await sees(page, "No price is known for openai:test", "costs")


async def test_an_approver_edits_and_approves_and_a_viewer_is_refused(stage, world, visit):
    await stage.publish({"id": "message-1", "refund": True, "text": MARKUP}, key="4711")
    await stage.run(definition := desk(world))
    (request,) = await stage.requests()
    _, url = await stage.serve("console", definition)
    viewer = await visit(url, "viewer")
    await go(viewer, "Inbox")
    await expect(viewer.get_by_role("button", name="Approve")).to_be_disabled()
    await viewer.get_by_role("button", name="Approve").evaluate(
        "b => { b.disabled = false; b.click() }"
    )
    await sees(viewer, "This needs the role approver.")

    page = await visit(url, "approver")
    await go(page, "Inbox")
    await sees(page, '"order": 18446744073709551617', "inbox")
    await page.get_by_text("Change the arguments").click()
    await page.get_by_label("order").fill("")
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    await page.get_by_role("button", name="Approve").press("Enter")
    await sees(page, "can be changed, but not removed")
    await page.get_by_label("order").fill("18446744073709551617")
    await page.get_by_label("amount").fill("19.90")
    await page.get_by_role("button", name="Approve").press("Enter")
    await page.get_by_role("button", name="Clear decided").click()
    await sees(page, "Nothing waits for a person", "empty")
    await stage.outcome()
    assert world.at("refund")[0].body == b'{"order":18446744073709551617,"amount":19.90}'
    assert "the-approver" in [row["by"] for row in await stage.client.audit(request["task_id"])]


async def test_an_operator_redrives_a_dead_letter_and_reads_a_shadow_diff(stage, world, visit):
    strict = desk(world, event_schema={"required": ["text"]})
    world.routes["crm"] = lambda r: status(
        200, {"tier": 1} if r.query["ticket"] == "drifted" else {"plan": "gold"}
    )
    await stage.publish(
        {"id": "good", "text": "Hi"}, {"id": "bare"}, {"id": "drifted", "text": "Hi"}, key="k"
    )
    worker = await stage.run(strict)
    await stage.lag_is_zero()
    await worker.stop()
    await stage.run(definition := desk(world, instructions="Be kind."))
    page = await visit((await stage.serve("console", definition))[1], "operator")
    await go(page, "Contracts")
    await sees(page, "/tier", "contracts")
    await go(page, "Dead letters")
    await sees(page, "invalid event", "dead-letters")
    await page.get_by_role("button", name="Redrive", exact=True).click()
    await sees(page, "1 / 1")
    assert (await stage.outcomes(3))["bare"]["status"] == "completed"

    await go(page, "Replays")
    await page.get_by_role("button", name="Show plan").click()
    await sees(page, "No tool is called.", "replays")
    await page.get_by_role("button", name="Start").click()
    await sees(page, "3 / 3", "shadow")
    await expect(page.locator("pre.bad")).to_have_text(['"Done."'])
    await expect(page.locator("pre.good")).to_have_text(['"Sorry about that!"'])


async def test_the_guards(stage, world):
    definition = desk(world)
    proxy = {"header": "X-User", "addresses": ["127.0.0.1"]}
    definition["console"] = {
        "users": USERS | {"behind-proxy": {"roles": ["operator"]}},
        "proxy": proxy,
    }
    _, url = await stage.serve("console", definition)

    async def code(method, path, headers, **options):
        return (
            await stage.http.request(method, f"{url}/api{path}", headers=headers, **options)
        ).status_code

    known = {"X-User": "behind-proxy"}
    for operation in OPERATIONS:
        path = operation.path.replace("{", "").replace("}", "")
        assert await code(operation.method, path, {"Authorization": "Bearer wrong"}, json={}) == 401
        for role, token in TOKENS.items() if operation.method == "POST" else ():
            answer = await code("POST", path, {"Authorization": f"Bearer {token}"}, json={})
            assert answer == (400 if role == operation.role else 403)
    assert await code("GET", "/me", known) == 200
    assert await code("GET", "/me", {"X-User": "a stranger"}) == 403
    assert await code("GET", "/me", known | {"Host": "rebound.example.com"}) == 421
    assert await code("POST", "/agents/a/pause", known, data={"a": "form"}) == 415
    assert (
        await code("POST", "/agents/a/pause", known | {"Sec-Fetch-Site": "cross-site"}, json={})
        == 403
    )

    definition["console"]["proxy"]["addresses"] = ["10.0.0.0/8"]
    _, url = await stage.serve("console", definition)
    assert await code("GET", "/me", known) == 401


async def test_only_a_member_of_its_group_decides_a_request(stage, world):
    definition = desk(world)
    definition["tools"]["refund"]["approval"] = {"group": "finance"}
    await stage.publish({"id": "e", "refund": True})
    await stage.run(definition)
    (request,) = await stage.requests()
    _, url = await stage.serve("console", definition)
    reply = await stage.http.post(
        f"{url}/api/tasks/{request['task_id']}/approve",
        json={"request": request["id"]},
        headers={"Authorization": f"Bearer {TOKENS['approver']}"},
    )
    assert "you are not in it" in reply.json()["error"]
