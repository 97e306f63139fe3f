"""Finds the examples in the manual."""

import re

from tests.support.stage import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def text_of(page):
    """A page by its path, or by its name without the folder and the suffix."""
    (path,) = [path for path in PAGES if page in (path, path.stem)]
    return path.read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def python_of(page, number=0):
    source, names = blocks(page, "python")[number], {}
    exec(source, names)
    return names
