"""Builds the site with Zensical, from a copy of docs/ that also has the files it links to."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import click

from .markdown import ManualError

# Code comes first, so that what looks like a link inside it is passed over.
_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.DOTALL)
_BESIDE_CONCEPTS = ("guarantees.md", "glossary.md", "comparison.md")
_GUIDES = ("agents", "events", "tools", "operations")


def _targets(page: Path) -> list[Path]:
    text = page.read_text() if page.exists() else ""
    return [(page.parent / found).resolve() for found in _LINK.findall(text) if found]


def _title(path: Path) -> str:
    page = path / "index.md" if path.is_dir() else path
    heading = re.search(r"^# (.*)", page.read_text(), re.MULTILINE) if page.exists() else None
    return heading[1].replace("`", "") if heading else path.name.capitalize()


def _entries(folder: Path, docs: Path) -> list[Any]:
    """A folder's pages: its index, those that this links to in its order, and then the rest."""
    index = folder / "index.md"
    linked = (path.parent if path.name == index.name else path for path in _targets(index))
    order = [index, *linked, *(folder / name for name in _GUIDES), *sorted(folder.iterdir())]
    return [
        {_title(path): _entries(path, docs)} if path.is_dir() else str(path.relative_to(docs))
        for path in dict.fromkeys(order)
        if path.parent == folder and (path.is_dir() or (path.suffix == ".md" and path.exists()))
    ]


def navigation(docs: Path) -> list[Any]:
    placed = ("index.md", "tutorial.md", *_BESIDE_CONCEPTS)
    return [
        {"Home": "index.md"},
        {"Tutorial": "tutorial.md"},
        {"How-to guides": _entries(docs / "how-to", docs)},
        {"Concepts": [*_entries(docs / "concepts", docs), *_BESIDE_CONCEPTS]},
        {"Reference": _entries(docs / "reference", docs)},
        {"Project": [page.name for page in sorted(docs.glob("*.md")) if page.name not in placed]},
    ]


class _Copy:
    """The site has no repository to point at, so each linked file becomes a page of its own."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self._docs, self._folder = root, root / "docs", folder
        self._pages: dict[Path, Path] = {}
        self.broken: list[str] = []

    def add(self, source: Path) -> Path:
        """Returns where the copy is."""
        if source not in self._pages:
            self._pages[source] = copy = self._place(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if copy.suffix == ".md":
                copy.write_text(self._text(source))
            else:
                shutil.copyfile(source, copy)
        return self._pages[source]

    def _place(self, source: Path) -> Path:
        if source.is_relative_to(self._docs):
            return self._folder / source.relative_to(self._docs)
        # Zensical passes over hidden files, and takes a README for its folder's index.
        name = re.sub(r"(^|/)\.", r"\1", str(source.relative_to(self._root)))
        is_picture = source.suffix in (".png", ".svg")
        return self._folder / "files" / (name if is_picture else f"{name}.md")

    def _text(self, source: Path) -> str:
        if source.is_dir():
            files = (p for p in sorted(source.iterdir()) if not p.name.startswith(("__pyc", ".")))
            body = "\n".join(f"- [`{p.name}`]({self._link(source, p)})" for p in files)
        elif source.suffix == ".md":
            body = _LINK.sub(lambda found: self._relinked(source, found), source.read_text())
        else:
            body = f"````{source.suffix[1:] or 'text'}\n{source.read_text()}````"
        if source.is_relative_to(self._docs):
            return body
        title = "" if source.suffix == ".md" else f"# `{source.relative_to(self._root)}`\n\n"
        return f"---\nsearch: {{exclude: true}}\n---\n{title}{body}\n"

    def _relinked(self, page: Path, found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        target = (page.parent / found[1]).resolve()
        if target.is_dir() and target.is_relative_to(self._docs):
            target /= "index.md"
        if not (target.exists() and target.is_relative_to(self._root)):
            self.broken.append(f"{page.relative_to(self._root)}: {found[1]} does not exist")
            return found[0]
        return f"]({self._link(page, target)}"

    def _link(self, source: Path, target: Path) -> str:
        return os.path.relpath(self.add(target), self._pages[source].parent)


def build(root: Path, folder: Path) -> Path:
    """Returns the site's folder. Raises ManualError if a link or an anchor leads nowhere."""
    shutil.rmtree(folder, ignore_errors=True)
    copy = _Copy(root, folder / "docs")
    # The pages at the top are built only to have their links checked.
    for source in sorted([*(root / "docs").rglob("*.*"), *root.glob("*.md")]):
        copy.add(source)
    shutil.copy(Path(__file__).with_name("site.css"), folder / "docs")
    settings = tomllib.loads(Path(__file__).with_name("site.toml").read_text())
    # JSON is YAML too, and Python can write it.
    (folder / "mkdocs.yml").write_text(json.dumps(settings | {"nav": navigation(root / "docs")}))
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if copy.broken or done.returncode:
        said = click.unstyle(done.stdout + done.stderr)
        # After its warnings, Zensical aborts with a traceback that adds nothing.
        said = re.sub(r"Traceback .*--strict flag is set\n", "", said, flags=re.DOTALL)
        raise ManualError("\n".join([said, *copy.broken]).strip())
    return folder / "site"
