"""The manual's Python passes strict type checks, and a list of mistakes does not."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepline import Agent, App, Model, Tool
from stepline.schemas.definitions import keywords
from tests.manual.pages import PAGES, blocks
from tests.support.stage import ROOT

USES = Path(__file__).with_name("uses.py")
# Its blocks are generated from the source, and are no programs.
SIGNATURES = ROOT / "docs/reference/python.md"
CHECKERS = {
    "mypy": ["mypy", "--strict", "--cache-dir", str(ROOT / ".mypy_cache")],
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.long
@pytest.mark.timeout(600)  # Without its cache, mypy reads all three frameworks.
@pytest.mark.parametrize("checker", CHECKERS)
def test_documented_uses_pass_and_mistakes_are_caught(tmp_path, checker):
    shutil.copy(USES, tmp_path)
    users_own = "from pydantic_ai import Agent\n\ndesk = Agent()\n"
    (tmp_path / "with_pydantic_ai.py").write_text(users_own)
    for page in set(PAGES) - {SIGNATURES}:
        for number, source in enumerate(blocks(page, "python")):
            (tmp_path / f"page_{page.stem.replace('-', '_')}_{number}.py").write_text(source)
    command = [sys.executable, "-m", *CHECKERS[checker], "."]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = set(re.findall(r"(\w+\.py):(\d+)(?::\d+ -|:) error", output))
    lines = enumerate(USES.read_text().splitlines(), 1)
    assert found == {("uses.py", str(n)) for n, line in lines if line.endswith("# wrong")}, output


@pytest.mark.parametrize("definition", [Agent, App, Model, Tool])
def test_type_checkers_know_every_key(definition):
    keys = getattr(keywords, f"{definition.__name__}Keys")
    assert keys.__annotations__.keys() == definition.model_fields.keys()
