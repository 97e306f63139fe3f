"""Counts the pieces into which tokenizers may cut a text.

A regular expression says it more plainly, and `tests/agents/models/test_pieces.py` has those.
Translating and counting bytes gives the same numbers ten times as fast.
"""

import re
import string


def _table(default: bytes, **classes: str) -> bytes:
    """For `bytes.translate`: each character becomes the name of its class."""
    names = {ord(char): ord(name) for name, chars in classes.items() for char in chars}
    return bytes(names.get(byte, default[0] if default else byte) for byte in range(256))


class _Kinds(dict[int, str]):
    """CJK, digit, underscore, letter, space or mark."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        if 0x3040 <= code <= 0x9FFF or 0xAC00 <= code <= 0xD7AF:
            kind = "c"
        elif char.isalnum():
            kind = "d" if char.isdecimal() else "l"
        else:
            kind = "u" if char == "_" else "s" if char.isspace() else "m"
        if code <= 0xFFFF:  # So that no text can make this grow without bound.
            self[code] = kind
        return kind


_KINDS = _Kinds()
_ONLY = {kind: _table(b" ", **{kind: kind}) for kind in "lm"}
_CASES = _table(b"", a=string.ascii_lowercase, A=string.ascii_uppercase)
# Each alternative begins with a plain character, which lets `re` skip all others.
_JOINT = re.compile(rb'"[,:]"?|"}|{"|,"')
_CONSONANTS = _table(b" ", c="bcdfghjklmnpqrstvwxz")
_RARE = _table(b"\0", c="jqxz")


def largest(text: str) -> int:
    """Words, runs of marks, and up to three digits or CJK characters. A lone mark joins a word."""
    kinds = b"s" + text.translate(_KINDS).encode()
    words, marks = (kinds.translate(_ONLY[k]).count(b" " + k.encode()) for k in "lm")
    joined = kinds.count(b"ml") - kinds.count(b"mml")
    if b"u" in kinds:
        joined += kinds.count(b"mul") - kinds.count(b"mmul")
    return words + marks - joined + _threes(kinds, b"d") + _threes(kinds, b"c")


def _threes(kinds: bytes, kind: bytes) -> int:
    if kind not in kinds:
        return 0
    return kinds.replace(3 * kind, b"#").replace(2 * kind, b"#").replace(kind, b"#").count(b"#")


def smallest(raw: bytes) -> int:
    """Up to three small letters with a space or a capital before them, JSON's joints, or a byte."""
    cases = _JOINT.sub(b".", raw).translate(_CASES)
    cases = cases.replace(b"aaa", b"b").replace(b"aa", b"b").replace(b"a", b"b")
    return len(cases) - cases.count(b" b") - cases.count(b"Ab") - cases.count(b" Ab")


def unspeakable(raw: bytes) -> int:
    """Three consonants in a row, and the rare letters outside those."""
    rest = raw.translate(_CONSONANTS).replace(b"ccc", b"\0\0\0")
    rare = int.from_bytes(rest) & int.from_bytes(raw.translate(_RARE))
    return rest.count(b"\0") // 3 + rare.to_bytes(len(raw)).count(b"c")
