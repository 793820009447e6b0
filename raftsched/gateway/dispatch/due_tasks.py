"""Hands a worker its leased tasks in order of urgency, and none before it is due."""

import asyncio
import heapq
from collections.abc import Callable
from operator import attrgetter

from raftsched import limits
from raftsched.concurrency import Wakeup
from raftsched.core.api import decode_spec
from raftsched.gateway.dispatch.holdings import HeldLeases, Holdings
from raftsched.node.leader.leasing.messages import Deliveries, Delivery
from raftsched.node.node import Node


class DueTasks:
    """`released` is notified when tasks that were withheld have gone to `deliver`."""

    def __init__(
        self,
        node: Node,
        holdings: Holdings,
        deliver: Callable[[list[Delivery]], None],
        released: Wakeup,
    ) -> None:
        self._node = node
        self._clock = node.env.clock
        self._holdings = holdings
        self._deliver = deliver
        self._released = released
        self._due: list[Delivery] = []
        self._withheld: list[tuple[int, int, int, Delivery]] = []  # a heap, by monotonic time
        self._release: asyncio.TimerHandle | None = None

    def add(self, held: HeldLeases, tasks: list[Delivery], deliveries: Deliveries) -> None:
        """Takes some of an answer's tasks. Those that are due already wait for `flush`."""
        # The leader's reading of cluster time is behind by however long its answer took to arrive.
        own_reading_us = self._node.peers.clocks.cluster_time_us(deliveries.voters) or 0
        cluster_us = max(deliveries.cluster_time_us, own_reading_us)
        now_us = self._clock.monotonic_us()
        self._due += [each for each in tasks if each.due_us <= cluster_us]
        for each in [each for each in tasks if each.due_us > cluster_us]:
            held.withheld.add(each.token)
            release_us = now_us + each.due_us - cluster_us
            heapq.heappush(self._withheld, (release_us, held.partition, each.token, each))
        if held.withheld:
            self._release_due()

    def close(self) -> None:
        if self._release is not None:
            self._release.cancel()

    def _release_due(self) -> None:
        now_us, released = self._clock.monotonic_us(), []
        while self._withheld and self._withheld[0][0] <= now_us:
            _, partition, token, delivery = heapq.heappop(self._withheld)
            if (held := self._holdings.get(partition)) and token in held.withheld:
                held.withheld.remove(token)
                released.append(delivery)
        if self._release is not None:
            self._release.cancel()
        if self._withheld:
            # The loop's timers count whole milliseconds.
            wait_s = max(self._withheld[0][0] - now_us, 1000) / limits.SECOND_US
            self._release = asyncio.get_running_loop().call_later(wait_s, self._release_due)
        if released:
            self._deliver(released)
            self._released.notify()

    def flush(self) -> None:
        """Delivers the tasks that are due, by priority and then by due time."""
        if self._due:
            due, self._due = self._due, []
            due.sort(key=attrgetter("due_us"))
            priorities = {spec: decode_spec(spec).priority for spec in {each.spec for each in due}}
            if len(priorities) > 1:
                due.sort(key=lambda each: priorities[each.spec])
            self._deliver(due)
