"""What people write by hand: schedules, Kafka's settings, and the cases of an evaluation."""

import itertools
import os

from stepline import SteplineError
from stepline.operators.evaluation import cases
from stepline.producers.kafka import tuning
from stepline.schemas.support.cron import Schedule
from tests.fuzzing.dice import examples

# Half an hour before Oslo's clocks go forward, and before they go back.
CHANGES = [1_774_744_200_000, 1_792_888_200_000]


def test_a_schedule_is_refused_or_ticks_in_order():
    valid = ["*/15 2 * * *", "0 8 L JAN-MAR 1#2", "*/5 * * * * *", "30 1-3,9 29 2 5L"]
    for dice in examples(150):
        with dice:
            zone = dice.text("Europe/Oslo") if dice.random() < 0.2 else "Europe/Oslo"
            schedule, start, is_valid = (
                Schedule(dice.text(*valid), zone),
                dice.choice(CHANGES),
                False,
            )
            with dice.allowing(ValueError):
                schedule.check()
                is_valid = True
            if is_valid and (ticks := list(itertools.islice(schedule.after(start), 4))):
                assert [start, *ticks] == sorted({start, *ticks})
                assert schedule.last_between(start, ticks[-1], 2) == ticks[-2:]
                assert schedule.event(ticks[0])


def test_kafka_options(monkeypatch):
    valid = ["linger.ms=5, client_id=a", "compression_type=gzip\nmax_request_size=100000"]
    monkeypatch.setenv("STEPLINE_KAFKA_OPTIONS", "")
    for dice in examples(300):
        with dice, dice.allowing(SteplineError):
            os.environ["STEPLINE_KAFKA_OPTIONS"] = dice.text(*valid).replace("\0", "")
            options = tuning.for_client("producer", "127.0.0.1:1", {})
            # Kafka's protocol has 32 bits for each.
            assert all(isinstance(value, str) or 0 <= value < 2**31 for value in options.values())


def test_the_cases_of_an_evaluation(tmp_path):
    failure = {"cause": "refused", "reason": "No", "data": {}}
    case = {"name": "a", "event": {"id": 1}, "events": [[1.5, {}]], "key": "k", "memory": {}}
    case |= {"now": "2026-01-31T09:00:00Z", "headers": {"a": "b"}}
    case |= {"results": [{"tool": "t", "result": 1}, {"tool": "t", "failure": failure}]}
    rule = 'status == "completed" && calls.exists(call, call.tool == "t")'
    path = tmp_path / "cases.jsonl"
    for dice in examples(150):
        with dice, dice.allowing(SteplineError):
            path.write_bytes(dice.json(case, case, {"event": 1, "expect": rule}) + b"\n")
            assert cases.read(path)
