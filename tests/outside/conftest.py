"""Opt-in tests, which need data or a server that the repository does not hold."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def setting():
    def read(name):
        return os.environ.get(name) or pytest.skip(f"{name} is not set; see docs/development.md")

    return read


@pytest.fixture
def data(setting):
    return Path(setting("STEPLINE_TEST_DATA")).resolve()
