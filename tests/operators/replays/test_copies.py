"""How a rebuild puts journals together from their pieces on Kafka."""

import dataclasses
import itertools
import random

from stepline.consumers.recovery import copies
from stepline.producers.kafka import archive
from stepline.schemas.support import scratch
from stepline.schemas.wire import Record
from stepline.state.vault import seals

SEAL = seals.Seal("abc:0:0123abcd", bytes(range(seals.DATA_KEY_BYTES)))


class OneKey:
    """A vault that counts the pieces which are opened."""

    opened = 0

    async def load_ahead(self, labels):
        pass

    async def seal_of(self, label):
        self.opened += 1
        return SEAL


def sent(task, data, start=0, *, final=False, begun_at=1, generation=1, size=100):
    piece = archive.Piece(begun_at, generation, start, len(data), final)
    return [
        Record("t", 0, 0, key=own.key, value=own.value, headers=own.headers)
        for own in archive.records("t", task, data, piece, size, SEAL)
    ]


def altered(records):
    return [dataclasses.replace(record, value=record.value + b"!") for record in records]


async def read(records, at_once, vault=None):
    """The finished journals, and the unfinished ones."""
    records = [dataclasses.replace(record, offset=at) for at, record in enumerate(records)]
    with scratch.database(*copies.TABLES) as database:
        found = copies.Copies(database, vault or OneKey(), lambda *_: None)
        batches = (records[at : at + at_once] for at in range(0, len(records), at_once))
        finished = [copy for batch in batches async for copy in found.finished_in(batch)]
        return finished, list(found.unfinished())


async def test_pieces_are_not_opened_if_their_whole_journal_follows():
    records = [*sent("a", b"1\n"), *sent("b", b"1\n"), *sent("a", b"1\n2\n", 2)]
    records += sent("a", b"1\n2\n3\n", final=True)
    found = await read(records, 10, vault := OneKey())
    assert found == ([("a", 1, b"1\n2\n3\n", "0:3")], [("b", 1, b"1\n", "")])
    assert vault.opened == 2


async def test_pieces_stand_in_for_a_whole_journal_that_has_been_altered():
    records = [*sent("a", b"1\n"), *sent("a", b"1\n2\n", 2)]
    records += altered(sent("a", b"1\n2\n3\n", final=True))
    assert await read(records, 10) == ([], [("a", 1, b"1\n2\n", "")])


def life_of(task, dice):
    """A task may be retried, be left unfinished, and be made again from the same event."""
    for begun_at in range(1, dice.randint(2, 3)):
        data = b""
        for generation in range(1, dice.randint(2, 4)):
            start, size = 0, dice.choice([10, 100])
            about = {"begun_at": begun_at, "generation": generation, "size": size}
            for _ in range(dice.randrange(3)):
                data += b"%d\n" % dice.randrange(1000)
                yield from sent(task, data, start, **about)
                start = len(data)
            if dice.random() < 0.3:
                break
            final = sent(task, data := data + b"end\n", final=True, **about)
            yield from altered(final) if dice.random() < 0.1 else final


async def test_it_makes_no_difference_where_a_batch_ends():
    for seed in range(200):
        dice = random.Random(seed)
        side_by_side = itertools.zip_longest(*(life_of(task, dice) for task in "abc"))
        records = [record for turn in side_by_side for record in turn if record]
        one_by_one = await read(records, 1)
        assert [await read(records, size) for size in (7, 1000)] == [one_by_one] * 2, seed
