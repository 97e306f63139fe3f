import pytest

from tests.privacy.shop import new_key


@pytest.fixture
def is_encrypted():
    return True


@pytest.fixture(autouse=True)
def master_key(monkeypatch, is_encrypted):
    """It comes before the stage, whose client reads the key as it opens."""
    if is_encrypted:
        monkeypatch.setenv("STEPLINE_ENCRYPTION_KEY", key := new_key())
        return key
    return None
