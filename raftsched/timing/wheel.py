"""A hierarchical timing wheel: a ring of seconds above a ring of milliseconds."""

import heapq

Timer = tuple[int, bytes]  # when it is due in ms, and its name


class _Ring:
    """Slots, with a bit for each that is occupied, so that empty stretches cost nothing."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: dict[int, list[Timer]] = {}
        self._occupied = 0

    def add(self, tick: int, timer: Timer) -> None:
        slot = tick % self._size
        self._slots.setdefault(slot, []).append(timer)
        self._occupied |= 1 << slot

    def first_from(self, tick: int) -> int | None:
        """The first occupied tick within one turn of this one."""
        if not self._occupied:
            return None
        ahead = (self._occupied | self._occupied << self._size) >> tick % self._size
        return tick + (ahead & -ahead).bit_length() - 1

    def take(self, tick: int) -> list[Timer]:
        slot = tick % self._size
        self._occupied &= ~(1 << slot)
        return self._slots.pop(slot, [])


class TimingWheel:
    """Holds timers up to `span_s` ahead of its hand (its time), and returns them in order."""

    def __init__(self, now_ms: int, span_s: int) -> None:
        self._hand_ms = now_ms
        self._span_s = span_s
        self._seconds = _Ring(span_s)
        self._milliseconds = _Ring(1000)  # the hand's own second
        self._passed: list[Timer] = []  # a heap of those that the hand has reached
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, due_ms: int, name: bytes) -> None:
        assert due_ms // 1000 < self._hand_ms // 1000 + self._span_s, "beyond the wheel's span"
        self._count += 1
        self._place((due_ms, name))

    def advance(self, now_ms: int) -> None:
        """Move the hand forward. If time has gone back, the hand waits for it."""
        while (tick_ms := self._next_tick_ms()) is not None and tick_ms <= now_ms:
            self._hand_ms = tick_ms
            for timer in self._milliseconds.take(tick_ms) or self._seconds.take(tick_ms // 1000):
                self._place(timer)
        self._hand_ms = max(self._hand_ms, now_ms)

    def pop_due(self, now_ms: int, limit: int) -> list[bytes]:
        self.advance(now_ms)
        names: list[bytes] = []
        while self._passed and self._passed[0][0] <= now_ms and len(names) < limit:
            names.append(heapq.heappop(self._passed)[1])
        self._count -= len(names)
        return names

    def next_due_ms(self) -> int | None:
        """No timer is due before this. For one in a later second, it is that second's start."""
        return self._passed[0][0] if self._passed else self._next_tick_ms()

    def _next_tick_ms(self) -> int | None:
        tick_ms = self._milliseconds.first_from(self._hand_ms)
        if tick_ms is not None:
            return tick_ms
        second = self._seconds.first_from(self._hand_ms // 1000)
        return None if second is None else second * 1000

    def _place(self, timer: Timer) -> None:
        due_ms = timer[0]
        if due_ms <= self._hand_ms:
            heapq.heappush(self._passed, timer)
        elif due_ms // 1000 == self._hand_ms // 1000:
            self._milliseconds.add(due_ms, timer)
        else:
            self._seconds.add(due_ms // 1000, timer)
