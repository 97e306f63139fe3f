import re

from hypothesis import given, settings
from hypothesis import strategies as st

from stepline.agents.models import pieces

CJK = "\u3040-\u9fff\uac00-\ud7af"
LARGEST = re.compile(rf"[{CJK}]{{1,3}}|\d{{1,3}}|[^\w\s]?_?[^\W\d_{CJK}]+|[^\w\s]+")
SMALLEST = re.compile(rb' ?[A-Z]?[a-z]{1,3}|"[,:]"?|[{,]"|"}|[\s\S]')
UNSPEAKABLE = re.compile(rb"[b-df-hj-np-tv-xz]{3}|[jqxz]")


@settings(max_examples=1500)
@given(
    st.text(
        'aabcjqxyAZ  019_.,:"{}#\n\0\u00e9\u0416\u0663\u00b2\u4e2d\ud55c\U0001f600', max_size=40
    )
)
def test_the_counts_are_those_of_the_regular_expressions(text):
    raw = text.encode()
    found = (pieces.largest(text), pieces.smallest(raw), pieces.unspeakable(raw))
    expected = (LARGEST.findall(text), SMALLEST.findall(raw), UNSPEAKABLE.findall(raw))
    assert found == tuple(map(len, expected))
