"""Seeded changes to valid input. Hypothesis would take most of the time for making the examples.

STEPLINE_TEST_FUZZ=N runs N times as many examples.
"""

import contextlib
import json
import os
import random
import time
import traceback

_SCALE = int(os.environ.get("STEPLINE_TEST_FUZZ", "1"))
_MOST_CPU_SECONDS = 5

_NUMBERS = [0, 1, -1, 2, 255, 2**31, -(2**31) - 1, 2**63, 2**64, 10**30, 10**400]
_FRACTIONS = [0.5, -0.0, 1.0, 1e-320, 1e308]
_TEXTS = [
    *("", " ", "a", "0", "-1", "1e999", "NaN", "inf", "null", "true", "9" * 20, "9" * 5000),
    *("\0", "\r\n", "é", "٣", "²", "\U0001f600", "%", "%00", "%ff", "..", "{", "{}", "{x}", "[]"),
    *"#*/\\,;:=&?\"'-.",
]
_BYTES = [b"\0", b"\1", b"\x7f", b"\x80", b"\xff", b"\xff" * 9 + b"\1", b"\0" * 4, b"[" * 300]


class Dice(random.Random):
    """One example. Leaving its `with` block by any exception counts as a fault."""

    def __init__(self, number, run):
        super().__init__(number)
        self._number, self._run, self._given = number, run, []

    def __enter__(self):
        self._began = time.thread_time()

    def __exit__(self, _, error, trace):
        given = f"Example {self._number}: {[repr(each)[:1500] for each in self._given]}"
        assert time.thread_time() - self._began < _MOST_CPU_SECONDS, given
        if isinstance(error, Exception):
            error.add_note(given)
            place = traceback.extract_tb(trace)[-1]
            self._run.faults.setdefault((type(error), place.filename, place.lineno), error)
            return True
        return False

    @contextlib.contextmanager
    def allowing(self, *errors):
        try:
            yield
        except errors:
            self._run.refused += 1
        else:
            self._run.accepted += 1

    def _noted(self, value):
        self._given.append(value)
        return value

    def _times(self):
        return range(self.choice([0, 1, 1, 1, 2, 4]))

    def _spliced(self, whole, parts):
        for _ in self._times():
            start = self.randint(0, len(whole))
            stop = start + self.choice([0, 0, 1, 1, 3, len(whole)])
            copied = whole[self.randint(0, len(whole)) :][:8]
            whole = whole[:start] + self.choice([copied, whole[:0], *parts()]) + whole[stop:]
        return whole

    def _text(self, valid):
        return self._spliced(valid, lambda: self.sample(_TEXTS, 3))

    def text(self, *valid):
        """One of these, usually with some changes, or now and then any text."""
        return self._noted(self._text(self.choice(valid) if self.random() < 0.95 else ""))

    def bytes(self, *valid):
        def parts():
            return self.randbytes(1), self.choice(_BYTES), self.choice(_TEXTS).encode()

        if self.random() < 0.05:
            return self._noted(self.randbytes(self.randrange(40)))
        return self._noted(self._spliced(self.choice(valid), parts))

    def _anything(self, words, depth=2):
        match self.randrange(8 if depth else 6):
            case 0:
                return self.choice([None, None, True, False])
            case 1:
                return self.choice(_NUMBERS + _FRACTIONS)
            case 2 | 3:
                return self.choice(_TEXTS)
            case 4 | 5:
                return self.choice(words)
            case 6:
                return [self._anything(words, depth - 1) for _ in range(self.randrange(3))]
        names = self.choices(words, k=self.randrange(3))
        return {name: self._anything(words, depth - 1) for name in names}

    def data(self, *valid):
        """JSON data in which some parts are dropped, renamed, changed or put in another place."""
        root = [json.loads(json.dumps(self.choice(valid)))]
        for _ in self._times():
            places = list(_places(root))
            found = (word for holder, at in places for word in (at, holder[at]))
            words = ["a", *(word for word in found if isinstance(word, str))]
            (holder, at), (other, its) = self.choices(places, k=2)
            how = self.randrange(8)
            if how == 0 and holder is not root:
                del holder[at]
            elif how == 1 and isinstance(holder, dict):
                holder[self.choice(words + _TEXTS)] = holder.pop(at)
            elif how == 2:
                holder[at] = json.loads(json.dumps(other[its]))
            elif how < 5 and isinstance(holder[at], str):
                holder[at] = self._text(holder[at])
            elif how < 5 and isinstance(holder[at], int | float):
                holder[at] = self.choice(_NUMBERS + _FRACTIONS)
            else:
                holder[at] = self._anything(words)
        return self._noted(root[0])

    def json(self, *valid):
        """As bytes, which now and then are no JSON."""
        raw = json.dumps(self.data(*valid)).encode()
        return raw if self.random() < 0.9 else self.bytes(raw)


def _places(holder):
    for at in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, at
        if isinstance(holder[at], dict | list):
            yield from _places(holder[at])


class _Run:
    def __init__(self):
        self.faults, self.accepted, self.refused = {}, 0, 0


def examples(count):
    """Raises each distinct fault at the end, with the first input that caused it."""
    run = _Run()
    yield from (Dice(number, run) for number in range(count * _SCALE))
    if run.faults:
        raise ExceptionGroup("Fuzzing found faults.", list(run.faults.values()))
    assert run.accepted or not run.refused, "Even the unchanged examples were refused."
