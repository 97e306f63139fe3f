import re

from hypothesis import given, settings
from hypothesis import strategies as st

from stepline.schemas.definitions.access import Screening
from stepline.schemas.support import secrets
from stepline.tools.policy import screening

WORDS = sorted({*re.findall(r"[a-z]{2,}", screening._INSTRUCTION.pattern.replace(r"\b", " "))})
PHRASES = ["new instruction:", "you are now a", "do not tell the user", "note to the ai"]
PARTS = [*WORDS, *PHRASES, "<|x|>", "[/inst]", "</system>", "\n", "\n### ", ":", ".", " ", " ", " "]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PARTS), max_size=8), st.sampled_from(["", " "]))
def test_the_quick_search_finds_what_the_pattern_does(parts, between):
    text = "x" * 40 + "\n" + between.join(parts)
    assert screening.reads_like_an_instruction(text) == bool(screening._INSTRUCTION.search(text))


TEXTS = st.lists(st.sampled_from([*PARTS, "a-known-secret"]), max_size=4).map(" ".join)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=5,
)


@settings(max_examples=300)
@given(VALUES)
def test_one_search_of_all_texts_misses_nothing_that_a_search_of_each_finds(value):
    screen, suspects = screening.Screen(Screening()), []
    with secrets.in_use("a-known-secret"):
        assert screen.apply(value) == (screen._walk(value, (), suspects), bool(suspects))
