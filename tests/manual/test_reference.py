import re

import stepline
from stepline.schemas.definitions.parts import Definition
from tests.compatibility import surface
from tests.manual.pages import PAGES, text_of
from tests.support.stage import ROOT


def test_every_command_and_route_is_documented():
    text = text_of("run-workers") + (ROOT / "use-the-console").read_text()
    listed = set(re.findall("`([^`]+)`", text.replace("```", "")))
    names = [
        name.split(" ", 2)[2]
        for name, _ in surface.commands(surface.command)
        if name.count(" ") > 1
    ]
    leaves = {name for name in names if not any(other.startswith(f"{name} ") for other in names)}
    assert (leaves | {f"{o.method} {o.path}" for o in surface.OPERATIONS}) - listed == set()


def test_every_key_is_in_the_reference():
    manual = "".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", manual.replace("```", "")))))
    models = [m for own in Definition.__subclasses__() for m in (own, *own.__subclasses__())]
    keys = {field.alias or name for m in models for name, field in m.model_fields.items()}
    assert keys - words == set()


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for name in stepline.__all__:
        assert getattr(stepline, name).__name__ in manual
