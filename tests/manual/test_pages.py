import re
from typing import get_args

import pytest

from scripts.manual import site
from scripts.manual.markdown import ManualError
from tests.manual.pages import PAGES
from tests.support.stage import ROOT


def test_the_models_that_are_named_are_current():
    from anthropic.types import Model as Claude
    from openai.types import ChatModel

    current = [name for name in get_args(ChatModel) if name.startswith("gpt-6")]
    current += get_args(get_args(Claude)[0])
    files = (*PAGES, *ROOT.glob("*/*/*.yaml"), *ROOT.glob("operators/starter/*/*.*"))
    texts = [file.read_text() for file in files]
    named = set(re.findall(r"\b(?:gpt|claude)-[\w.-]*\w", "".join(texts)))
    assert named
    assert named <= set(current)


def test_the_site_builds_with_no_broken_link_and_loads_nothing_from_elsewhere(tmp_path):
    built = site.build(ROOT, tmp_path)
    loaded = r'(?:\bsrc|<link[^>]*\bhref)="(?:https?:)?//[^"]*|class="mermaid"'
    assert [
        url for page in built.rglob("*.html") for url in re.findall(loaded, page.read_text())
    ] == []


@pytest.mark.parametrize(
    ("page", "target"),
    [
        ("docs/index.md", "missing.md"),
        ("docs/index.md", "../examples/missing.yaml"),
        ("docs/index.md", "tutorial.md#missing"),
        ("CONTRIBUTING.md", "docs/tutorial.md#missing"),
    ],
)
def test_a_broken_link_or_anchor_fails_the_build(tmp_path, page, target):
    for folder in ("how-to", "concepts", "reference"):
        (tmp_path / "docs" / folder).mkdir(parents=True)
    for name in ("index", "tutorial", "guarantees", "glossary", "comparison"):
        (tmp_path / f"docs/{name}.md").write_text("# Title\n")
    (tmp_path / page).write_text(f"# Title\n\n[Here]({target})\n")
    with pytest.raises(ManualError, match="missing"):
        site.build(tmp_path, tmp_path / "build")


def test_the_source_files_that_are_named_exist():
    text = "".join(page.read_text() for page in (*PAGES, ROOT / "CONTRIBUTING.md"))
    named = re.findall(r"`(\w+/[\w/-]+\.py)`", text)
    assert [path for path in named if not (ROOT / path).exists()] == []
