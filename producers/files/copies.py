"""Numbers the copies of each event in a file, in constant memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from stepline.schemas.support import scratch

# A million events make one in sixteen look repeated, and those take the slow way.
_HEX_DIGITS = 6
_COUNT = (
    "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
)


class Copies:
    def __init__(self) -> None:
        # By how a hash begins, two bits: whether it was seen, and whether it was seen again.
        self._seen: bytearray | None = None

    def expect(self, hashes: Iterable[str]) -> None:
        """If it is told of all events beforehand, it need not count those that come once."""
        seen = self._seen = self._seen or bytearray(16**_HEX_DIGITS // 4)
        for content in hashes:
            place, part = divmod(int(content[:_HEX_DIGITS], 16), 4)
            seen[place] |= (seen[place] & 1 << part) << 4 | 1 << part

    @contextlib.contextmanager
    def counting(self) -> Iterator[Callable[[str], int]]:
        with scratch.database("seen (content BLOB PRIMARY KEY, times) WITHOUT ROWID") as counts:

            def number_of(content: str) -> int:
                place, part = divmod(int(content[:_HEX_DIGITS], 16), 4)
                if self._seen and not self._seen[place] & 16 << part:
                    return 1
                return int(counts.execute(_COUNT, (bytes.fromhex(content),)).fetchone()[0])

            yield number_of
