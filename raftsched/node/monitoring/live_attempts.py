"""Holds in memory the progress and logs of running attempts whose workers use this node."""

from collections import Counter

from msgspec import Struct

from raftsched import limits

# Tenant, session, task id and token. The session is included so that only the lease's holder can
# report on an attempt.
Lease = tuple[str, bytes, str, int]

_OVERHEAD_BYTES = limits.KIB


class LiveAttempt(Struct, array_like=True, gc=False):
    time_us: int
    progress: float | None
    message: str
    log: str
    stopping: bool = False
    holdup: str = ""
    awaited_id: str = ""

    @property
    def size(self) -> int:
        return len(self.log) + len(self.holdup) + _OVERHEAD_BYTES


class LiveAttempts:
    """A bounded cache. Ended attempts are never asked for, so they are left to be evicted."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[Lease, LiveAttempt]] = {}  # by tenant, the stalest first
        self._bytes: Counter[str] = Counter()
        self._all_bytes = 0

    def put(self, lease: Lease, live: LiveAttempt) -> None:
        self._drop(lease)
        self._latest.setdefault(tenant := lease[0], {})[lease] = live
        self._bytes[tenant] += live.size
        self._all_bytes += live.size
        while self._all_bytes > limits.MAX_LIVE_BYTES:
            [(largest, _)] = self._bytes.most_common(1)
            self._drop(next(iter(self._latest[largest])))

    def find(self, leases: list[Lease]) -> dict[int, LiveAttempt]:
        """The attempts that are known, by their positions in `leases`."""
        found = (self._latest.get(lease[0], {}).get(lease) for lease in leases)
        return {position: live for position, live in enumerate(found) if live is not None}

    def _drop(self, lease: Lease) -> None:
        own = self._latest.get(tenant := lease[0], {})
        if (live := own.pop(lease, None)) is not None:
            self._bytes[tenant] -= live.size
            self._all_bytes -= live.size
            if not own:
                del self._latest[tenant], self._bytes[tenant]
