"""How far one partition may be committed, and how much of it is held in memory."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Progress:
    next_offset: int
    max_records: int
    max_bytes: int
    committed: int | None = None
    revoked: bool = False
    held_records: int = 0
    held_bytes: int = 0
    # A dict, because it keeps the order of arrival, which is the order of offsets.
    _unfinished: dict[int, None] = field(default_factory=dict)

    def receive(self, offset: int) -> bool:
        """Register a record. False if it has been received before."""
        if offset < self.next_offset:
            return False
        self._unfinished[offset] = None
        self.next_offset = offset + 1
        return True

    def pass_gap(self, position: int) -> None:
        """Note that no record exists before `position`, as after a transaction's marker."""
        self.next_offset = max(self.next_offset, position)

    def finish(self, offset: int) -> None:
        del self._unfinished[offset]

    @property
    def safe_offset(self) -> int:
        return next(iter(self._unfinished), self.next_offset)

    def hold(self, size: int) -> None:
        self.held_records += 1
        self.held_bytes += size

    def let_go(self, size: int) -> None:
        self.held_records -= 1
        self.held_bytes -= size

    @property
    def full(self) -> bool:
        return self.held_records >= self.max_records or self.held_bytes >= self.max_bytes
