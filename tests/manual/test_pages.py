import re
from typing import get_args

import pytest

from tests.manual.pages import PAGES
from tests.support.stage import ROOT


def test_the_models_that_are_named_are_current():
    from anthropic.types import Model as Claude
    from openai.types import ChatModel

    current = [name for name in get_args(ChatModel) if name.startswith("gpt-6")]
    current += get_args(get_args(Claude)[0])
    texts = [file.read_text() for file in (*PAGES, *ROOT.glob("*/*/*.yaml"))]
    named = set(re.findall(r"\b(?:gpt|claude)-[\w.-]*\w", "".join(texts)))
    assert named
    assert named <= set(current)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        content = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = [h.lower().replace(",", "") for h in re.findall(r"^#+ (.*)", content, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert (ROOT / path).exists()
