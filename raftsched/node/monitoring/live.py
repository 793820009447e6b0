"""The progress and logs of the running attempts whose workers are at this node."""

from msgspec import Struct

from raftsched import limits

Lease = tuple[str, str, int]  # tenant, task id, token

_OVERHEAD_BYTES = limits.KIB


class Live(Struct, array_like=True, gc=False):
    time_us: int
    progress: float | None
    message: str
    log: str

    @property
    def size(self) -> int:
        return len(self.log) + _OVERHEAD_BYTES


class LiveAttempts:
    """One is asked for only while its lease lasts, so the ended ones can wait to be pushed out."""

    def __init__(self) -> None:
        self._latest: dict[Lease, Live] = {}
        self._bytes = 0

    def put(self, lease: Lease, live: Live) -> None:
        if (earlier := self._latest.pop(lease, None)) is not None:
            self._bytes -= earlier.size
        self._latest[lease] = live
        self._bytes += live.size
        while self._bytes > limits.MAX_LIVE_BYTES:
            self._bytes -= self._latest.pop(next(iter(self._latest))).size

    def find(self, leases: list[Lease]) -> dict[int, Live]:
        """By their places in the list, as many as fit in an answer."""
        found, room = {}, limits.MIB
        for place, lease in enumerate(leases):
            if room > 0 and (live := self._latest.get(lease)) is not None:
                found[place], room = live, room - live.size
        return found
