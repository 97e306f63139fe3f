"""The generated files. Each page is a template whose `$generated` comes from the source."""

from pathlib import Path

from stepline.schemas import publication

from . import commands, configuration, console_api, python_api
from .markdown import ROOT

_TEMPLATES = Path(__file__).with_name("templates")
_NOTICE = "<!-- Written by scripts/docs. Edit the docstrings, or scripts/manual/templates/. -->"
_PAGES = {
    "configuration.md": configuration.generate,
    "commands.md": commands.generate,
    "python.md": python_api.generate,
    "console-api.md": console_api.generate,
}


def files() -> dict[Path, str]:
    found = {path.resolve(): text for path, text in publication.documents().items()}
    for name, generate in _PAGES.items():
        title, body = (_TEMPLATES / name).read_text().split("\n", 1)
        text = body.replace("$generated", generate())
        found[ROOT / "docs/reference" / name] = f"{title}\n\n{_NOTICE}\n{text}"
    return found


def stale() -> dict[Path, str]:
    return {p: text for p, text in files().items() if not p.exists() or p.read_text() != text}
