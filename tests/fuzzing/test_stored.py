"""What Stepline stores on Kafka, where any client with the right could have changed it."""

import base64
import json
import os
from collections import Counter
from types import SimpleNamespace

from aiokafka import TopicPartition

from stepline import SteplineError, Unsealer
from stepline.consumers.recovery import keys, orders, rebuilding
from stepline.producers.kafka import archive, key_log
from stepline.schemas.errors import Altered, Locked
from stepline.schemas.wire import Record
from stepline.state.vault import master, seals
from tests.fuzzing.dice import examples

LABEL = "abc:17:0123abcd"
DATA_KEY = bytes(range(seals.DATA_KEY_BYTES))
SEAL = seals.Seal(LABEL, DATA_KEY)
MASTER = base64.b64encode(b"test" * 8).decode()


def reader_of(*records):
    async def bounds(_):
        return {TopicPartition("t", 0): range(len(records))}

    async def scan(_):
        yield records

    return SimpleNamespace(bounds=bounds, scan=scan)


def test_sealed_bytes_open_only_as_they_were():
    for dice in examples(300):
        with dice:
            data, place = b"x" + dice.bytes(b"data"), dice.text("place")
            sealed, piece = SEAL.close(data, place), SEAL.close_journal("t", data, place.encode())
            assert seals.label_of(sealed) == LABEL
            assert SEAL.open(sealed, place) == SEAL.open_journal("t", piece, place.encode()) == data
            with dice.allowing(Altered):
                assert seals.parse(seals.label_of(dice.bytes(sealed)))
            with dice.allowing(Altered):
                SEAL.open(changed := dice.bytes(sealed), elsewhere := dice.text(place))
                assert (changed, elsewhere) == (sealed, place)
            with dice.allowing(Altered):
                SEAL.open_journal("t", changed := dice.bytes(piece), place.encode())
                assert changed == piece


async def test_a_sealed_message_opens_only_as_it_was(monkeypatch):
    async def seal_of(*_):
        return SEAL

    monkeypatch.setattr(Unsealer, "_seal_of", seal_of)
    message = {"version": 1, "task_id": "t", "usage": {"calls": 1}, "output": "secret"}
    sealed = json.loads(SEAL.close_message(json.dumps(message).encode()))
    async with Unsealer("127.0.0.1:1") as unsealer:
        for dice in examples(300):
            with dice, dice.allowing(SteplineError):
                opened = await unsealer.unseal(changed := dice.json(sealed))
                given = json.loads(changed)
                assert opened == (message if "sealed" in given else given)


async def test_master_keys(monkeypatch):
    monkeypatch.setenv(master.VARIABLE, MASTER)
    first = master.MasterKeys()
    wrapped = await first.wrap(DATA_KEY, LABEL)
    for dice in examples(200):
        with dice:
            with dice.allowing(Locked):
                assert await first.unwrap(dice.text(wrapped), LABEL) == DATA_KEY
            # With a colon it would name a module to import.
            setting = dice.text(MASTER, f"{MASTER}, {MASTER}").replace(":", "").replace("\0", "")
            os.environ[master.VARIABLE] = setting
            with dice.allowing(SteplineError):
                own = master.MasterKeys()
                assert await own.unwrap(await own.wrap(DATA_KEY, LABEL), LABEL) == DATA_KEY


async def test_the_key_log():
    async def nothing(*_, **__):
        return None, None

    async def add_keys(wrapped):
        assert all(seals.parse(label) and isinstance(key, str) for label, key in wrapped.items())

    async def note_erasure(_, erasure):
        erasure.covers(Record("t", 0, 0))

    subjects = SimpleNamespace(add_keys=add_keys, note_erasure=note_erasure)
    store = SimpleNamespace(
        vault=SimpleNamespace(namespace="", records=subjects, refresh=nothing, forget_seals=list),
        shared=SimpleNamespace(as_stored=nothing, replace=nothing),
    )
    valid = [
        (key_log.KEY + LABEL, {"wrapped": "YQ=="}),
        (f"{key_log.ERASURE}abc", {"at": 1, "ends": {"t:0": 1}, "is_done": True}),
        (f"{key_log.WRITE}abc", {"until": 0}),
    ]
    for dice in examples(100):
        with dice, dice.allowing(SteplineError):
            name, value = dice.choice(valid)
            name, value = dice.bytes(name.encode()), dice.json(value | {"version": 4})
            await keys.restore(store, reader_of(Record("t", 0, 0, key=name, value=value)))


def test_the_headers_of_a_journals_piece():
    for dice in examples(300):
        with dice:
            piece = archive.Piece(
                dice.getrandbits(41), dice.randint(1, 9), 0, 2, dice.random() < 0.5
            )
            (sent,) = archive.records("t", "task", b"1\n", piece, 10, SEAL)
            assert archive.Piece.of(Record("t", 0, 0, headers=sent.headers)) == piece
            changed = Record("t", 0, 0, headers=[(n, dice.bytes(v)) for n, v in sent.headers])
            with dice.allowing(SteplineError):
                assert all(0 <= number < 2**63 for number in archive.Piece.of(changed))
            with dice.allowing(Altered):
                assert not (label := archive.label_of(changed)) or seals.parse(label)


async def test_orders():
    position = {"topic": "t", "partition": 0, "offset": 1}
    signal = {"task_id": "t", "generation": 1, "position": position, "name": "go", "request": {}}
    valid = [
        {"version": 3, "kind": "pause", "at": 1, "paused": {"by": "ann", "reason": ""}},
        {"version": 3, "kind": "signal", "at": 1, **signal},
    ]

    assert all(map(orders.is_whole, valid))

    async def open_message(message):
        return message

    for dice in examples(200):
        with dice, dice.allowing(SteplineError):
            run = object.__new__(rebuilding._Rebuild)
            run._vault, run._counts = SimpleNamespace(open_message=open_message), Counter()
            run._pause, run._signals = valid[0], {("t", "go"): valid[1]}
            record = Record("t", 0, 0, key=archive.ORDERS_KEY, value=dice.json(*valid))
            await run._read_order(record)
