import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepline.schemas.errors import JsonError
from stepline.schemas.support import exact_json
from stepline.schemas.wire import task_ids

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(values)
def test_any_value_survives_storage(value):
    encoded, copy = exact_json.round_trip(value)
    assert value == copy == exact_json.loads(encoded) == json.loads(encoded)


@pytest.mark.parametrize(
    "text", ["1.10", "1e3", "-0.0", "0.1234567890123456789012", str(2**64), "[]"]
)
def test_numbers_keep_their_spelling(text):
    assert exact_json.dumps(exact_json.loads(text)).decode() == text


@pytest.mark.parametrize(
    "source",
    [b"NaN", b"1e400", b'"\\ud83d"', b'"\xff"', b"[" * 65 + b"]" * 65, b"[" * 99_999, b"9" * 9999],
)
def test_what_could_not_be_stored_is_refused_at_the_door(source):
    with pytest.raises(JsonError):
        exact_json.loads(source)


def test_the_deepest_allowed_value_is_read():
    assert exact_json.loads(b"[" * 64 + b"]" * 63 + b",[]]")


def test_a_digest_ignores_spelling_but_not_value():
    same = [{"a": 1, "b": 1.5}, {"b": Decimal("1.50"), "a": 1.0}]
    different = [
        {"a": "1", "b": 1.5},
        {"a": True, "b": 1.5},
        {"a": 10, "b": 1.5},
        10**40,
        10**40 + 1,
    ]
    assert len({exact_json.digest(value) for value in same + different}) == 1 + len(different)


def test_stored_identities_never_change():
    assert exact_json.digest({"b": 1.50, "a": [None, "é"]})[:16] == "de043e5fba910e35"
    assert (
        task_ids.make("triage", b"T-1", "", "message-1")
        == "triage-00-e46ebf844666948fe03c1e6a753b1284"
    )
