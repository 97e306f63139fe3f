"""What the generators share."""

import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


class ManualError(Exception):
    """The source or a page lacks something that the manual needs."""


def described(text: str | None, what: str) -> str:
    if not text:
        raise ManualError(f"{what} has no description. Give it a docstring or a help text.")
    return inspect.cleandoc(text)


def require_mention(names: Iterable[str], text: str, what: str) -> None:
    """For parameters that have no help text of their own."""
    for name in names:
        if name not in text:
            raise ManualError(f"The docstring of {what} does not say what {name} is.")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if len(lines) > 2 else ""


def code(text: str, language: str) -> str:
    return f"```{language}\n{text}\n```"


def listed(items: Sequence[str], last: str) -> str:
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else items[0]


def link(heading: str) -> str:
    anchor = heading.lower().replace(".", "").replace(" ", "-")
    return f"[{heading}](#{anchor})"


def blocks(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))
