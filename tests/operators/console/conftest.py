import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.operators.console.browsing import QUIET, TOKENS


@pytest.fixture
async def visit():
    """Opens the console as a role. Each page is saved in STEPLINE_TEST_SCREENSHOTS, if set."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    faults = []
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=chromium, args=QUIET, chromium_sandbox=os.getuid() != 0
        )

        async def as_role(url, role, **options):
            page = await browser.new_page(viewport={"width": 1200, "height": 720}, **options)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
            page.on("dialog", lambda dialog: dialog.accept("Not now"))
            await page.goto(url)
            if role:
                await page.get_by_label("Token").fill(TOKENS[role])
                await page.keyboard.press("Enter")
            await expect(page.get_by_role("heading", name="Overview")).to_be_visible()
            return page

        expect.set_options(timeout=30_000)
        yield as_role
        await browser.close()
    assert faults == []
