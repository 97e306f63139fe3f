"""A help desk to look at, and ways to look."""

import os
from pathlib import Path

from playwright.async_api import expect

from tests.support.apps import model_app, read_tool, write_tool
from tests.support.world import calls, says

TOKENS = {role: f"{role}-token-0123456789" for role in ("viewer", "approver", "operator")}
USERS = {f"the-{role}": {"token": token, "roles": [role]} for role, token in TOKENS.items()}
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>Charged twice</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def desk(world, **agent):
    def answer(request):
        is_kind = "kind" in request.json["messages"][0]["content"]
        return says(
            "Sorry about that!" if is_kind else "Done.", prompt_tokens=180, completion_tokens=9
        )

    def second_turn(request):
        refund = calls(("refund", '{"order": 18446744073709551617, "amount": 20.50}'))
        return refund if request.event.get("refund") else answer(request)

    world.routes |= {"crm": {"plan": "gold"}, "refund": {"id": "r"}}
    world.script(
        lambda request: calls(("crm", {"ticket": request.event["id"]})), second_turn, answer
    )
    tools = {
        "crm": read_tool(
            world, "crm", contract={"fields": {"plan": "/plan"}}, timeout_seconds=2, max_retries=0
        ),
        "refund": write_tool(world, "refund", approval="always"),
    }
    return model_app(world, tools, event_id="/id", **agent) | {"console": {"users": USERS}}


async def sees(page, text, picture=None):
    await expect(page.get_by_text(text).filter(visible=True).first).to_be_visible()
    if picture and (folder := os.environ.get("STEPLINE_TEST_SCREENSHOTS")):
        for scheme in ("dark", "light"):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=Path(folder, f"{picture}-{scheme}.png"), full_page=True)
    if picture:
        await on_a_phone(page, folder and Path(folder, f"{picture}-phone.png"))


async def on_a_phone(page, path):
    """Nothing is off the screen, and the header leaves most of it."""
    size = page.viewport_size
    await page.set_viewport_size({"width": 375, "height": 667})
    outside = await page.locator("main :is(button, a, input, select, td, pre, time)").evaluate_all(
        "all => all.filter(e => e.getBoundingClientRect().right > 375).map(e => e.outerHTML)"
    )
    assert (outside, (await page.locator("header").bounding_box())["height"] < 100) == ([], True)
    if path:
        await page.screenshot(path=path, full_page=True)
    await page.set_viewport_size(size)


async def go(page, name):
    await page.get_by_role("link", name=name, exact=True).first.click()
