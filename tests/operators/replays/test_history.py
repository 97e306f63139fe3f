"""Which ending a finished journal is added to."""

import pytest

from stepline.consumers.recovery import history
from stepline.schemas.support import scratch

OUTCOME = history.PastEnding(1, "completed", 50, b"k", b"", "", "")


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({}, True),
        ({"generation": 2}, False),
        ({"at": 9}, False),
        ({"at": 100}, False),
        ({"archive": "0:1"}, False),
        ({"status": "skipped"}, False),
    ],
)
def test_a_journal_is_added_only_to_its_own_outcome(change, fits):
    with scratch.database(*history.TABLES) as database:
        endings = history.History(database, None, None, None)
        endings.note("t", ended := OUTCOME._replace(**change))
        assert endings.note_journal("t", 1, range(10, 100), "3:99", "5a") is fits
        added = ended._replace(archive="3:99", fingerprint="5a")
        assert endings.of("t") == (added if fits else ended)
