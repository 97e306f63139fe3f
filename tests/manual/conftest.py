import pytest

from stepline import load_app
from tests.manual.pages import blocks


@pytest.fixture
def yaml_of(tmp_path, monkeypatch):
    def load(page, **environment):
        models = {"MODEL": "openai:usual", "CHEAPER_MODEL": "openai:cheaper"}
        for name, value in (models | environment).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "app.yaml").write_text(*blocks(page, "yaml"))
        return load_app(tmp_path / "app.yaml")

    return load
