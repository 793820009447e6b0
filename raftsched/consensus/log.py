"""A replica's Raft log, term and vote in memory, and how much of them is on disk."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from raftsched.consensus.model import (
    Ballot,
    BrokenInvariant,
    Entry,
    EntryKind,
    LogWrite,
    Membership,
    Position,
    Watermark,
    membership_of,
)


class Log:
    """The entries, and the writes that the host must make to store them.

    The log is never empty. Its first entry is already applied, and is kept so that an append can be
    checked against its index and term.
    """

    def __init__(self, applied: Position, ballot: Ballot, stored: Sequence[Entry]) -> None:
        self.ballot = ballot if ballot.term >= applied.term else Ballot(applied.term)
        self.first_index = self.last_index = self.commit_index = self.durable_index = 0
        self._entries: list[Entry] = []
        # The running total of bytes at each entry. Only the differences are meaningful.
        self._offsets: list[int] = []
        self._memberships: list[tuple[int, Membership]] = []

        # A replica starts with a write, and trusts what it read from disk only once that write is
        # durable. What a killed process wrote can be readable without having been synced, so a
        # power loss could still take away a vote or an entry that the replica had vouched for.
        self._write: LogWrite | None = LogWrite(1, ballot=self.ballot)
        self._unwritten_index = 0
        # Each write on its way to the disk, with the index up to which it makes the log durable.
        self._syncing: deque[tuple[int, int]] = deque()
        self._watermarks: deque[tuple[int, Watermark]] = deque()  # as of each such write
        self.durable_watermark: Watermark | None = None  # None until the first write is durable
        self._ballot_write = 1
        self.newest_write = 1
        self.synced_write = 0

        self._load(applied, stored)

    @property
    def last_term(self) -> int:
        return self._entries[-1].term

    @property
    def membership(self) -> Membership:
        """The newest membership in the log, which takes effect even before it is committed."""
        return self._memberships[-1][1]

    @property
    def membership_index(self) -> int:
        return self._memberships[-1][0]

    @property
    def is_ballot_durable(self) -> bool:
        return self._ballot_write <= self.synced_write

    @property
    def watermark(self) -> Watermark:
        term, vote = self.ballot.term, self.ballot.vote
        return Watermark(term, self.last_index if self.last_term == term else 0, vote is not None)

    def entry(self, index: int) -> Entry:
        return self._entries[index - self.first_index]

    def term_at(self, index: int) -> int | None:
        if self.first_index <= index <= self.last_index:
            return self._entries[index - self.first_index].term
        return None

    def start_of_term(self, index: int) -> int:
        """The first index held with the same term as the entry at `index`."""
        earlier_term = self.entry(index).term - 1
        return self.first_index + bisect_right(self._entries, earlier_term, key=lambda e: e.term)

    def between(self, after: int, last: int) -> list[Entry]:
        return self._entries[after + 1 - self.first_index : last + 1 - self.first_index]

    def bytes_between(self, after: int, last: int) -> int:
        return self._offsets[last - self.first_index] - self._offsets[after - self.first_index]

    def batch(self, after: int, last: int, max_bytes: int) -> list[Entry]:
        """As many of the entries `between` as fit in `max_bytes`, but at least one."""
        budget = self._offsets[after - self.first_index] + max_bytes
        last_to_fit = self.first_index + bisect_right(self._offsets, budget) - 1
        return self.between(after, min(last, max(last_to_fit, after + 1)))

    def index_leaving(self, keep_bytes: int) -> int:
        """The highest index with at least `keep_bytes` after it, or else the first."""
        count = bisect_right(self._offsets, self._offsets[-1] - keep_bytes)
        return self.first_index + max(count - 1, 0)

    def append(self, entry: Entry) -> None:
        self._remember(entry)
        self._open_write()

    def set_ballot(self, ballot: Ballot) -> None:
        write = self._open_write()
        self.ballot = write.ballot = ballot
        self._ballot_write = write.number

    def truncate(self, index: int) -> None:
        """Drop the entry at `index` and all after it."""
        if index <= self.commit_index:
            raise BrokenInvariant(f"entry {index} is committed and cannot be replaced")
        self._open_write().deleted.append(range(index, self.last_index + 1))
        del self._entries[index - self.first_index :]
        del self._offsets[index - self.first_index :]
        while self.membership_index >= index:
            self._memberships.pop()
        kept = self.last_index = index - 1
        self._unwritten_index = min(self._unwritten_index, index)
        # The durable index falls back to the last entry kept, and so do the syncs under way. Those
        # syncs cover the dropped entries and not their replacements, which would otherwise count as
        # durable before they were on disk.
        self.durable_index = min(self.durable_index, kept)
        self._syncing = deque((number, min(last, kept)) for number, last in self._syncing)

    def trim(self, index: int) -> None:
        """Drop the entries below `index`."""
        if index <= self.first_index:
            return
        self._open_write().deleted.append(range(self.first_index, index))
        del self._entries[: index - self.first_index]
        del self._offsets[: index - self.first_index]
        while len(self._memberships) > 1 and self._memberships[1][0] <= index:
            del self._memberships[0]
        self.first_index = index

    def reset(self, position: Position) -> None:
        """Replace the whole log by an anchor at `position`, which the state holds durably."""
        self._open_write().deleted.append(range(self.first_index, self.last_index + 1))
        self._syncing.clear()
        self._start(position, [Entry(position.index, position.term, bytes([EntryKind.NOOP]))])
        self._unwritten_index = position.index

    def take_write(self) -> LogWrite | None:
        """All changes since the last call, as one write."""
        write, self._write = self._write, None
        if write is not None:
            write.entries = self.between(self._unwritten_index - 1, self.last_index)
            self._unwritten_index = self.last_index + 1
            self._syncing.append((write.number, self.last_index))
            self._watermarks.append((write.number, self.watermark))
        return write

    def synced(self, number: int) -> None:
        """Records that every write up to `number` is on disk."""
        if number > self.newest_write - (self._write is not None):
            raise BrokenInvariant(f"write {number} was reported durable before it was made")
        self.synced_write = max(self.synced_write, number)
        while self._syncing and self._syncing[0][0] <= number:
            self.durable_index = self._syncing.popleft()[1]
        while self._watermarks and self._watermarks[0][0] <= number:
            self.durable_watermark = self._watermarks.popleft()[1]

    def _load(self, applied: Position, stored: Sequence[Entry]) -> None:
        if stored:
            self.first_index, self.last_index = stored[0].index, stored[-1].index
            if self.first_index > applied.index:
                raise BrokenInvariant(
                    f"the state ends at {applied.index} but the log starts at {self.first_index}"
                )
        offset = applied.index - self.first_index
        if offset < len(stored) and stored[offset].term == applied.term:
            self._start(applied, stored)
            self._unwritten_index = self.last_index + 1
        else:
            # The stored log is discarded unless it contains the state's last entry, because its
            # entries may otherwise conflict with the state. That happens to a new replica, and to
            # one that died between installing a checkpoint and resetting its log.
            self.reset(applied)

    def _start(self, applied: Position, entries: Sequence[Entry]) -> None:
        self.first_index = self.last_index = entries[0].index
        self.commit_index = self.durable_index = applied.index
        self._entries, self._offsets = [entries[0]], [0]
        self._memberships = [(applied.index, applied.membership)]
        for entry in entries[1:]:
            self._remember(entry)

    def _remember(self, entry: Entry) -> None:
        if entry.index != self.last_index + 1:
            raise BrokenInvariant(f"entry {entry.index} cannot follow entry {self.last_index}")
        self.last_index = entry.index
        self._entries.append(entry)
        self._offsets.append(self._offsets[-1] + len(entry.command))
        if entry.kind == EntryKind.MEMBERSHIP and entry.index > self.membership_index:
            self._memberships.append((entry.index, membership_of(entry)))

    def _open_write(self) -> LogWrite:
        if self._write is None:
            self.newest_write += 1
            self._write = LogWrite(self.newest_write)
        return self._write
