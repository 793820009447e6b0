"""Feeds one worker session: leases tasks for its free room, and knows what it holds.

Each partition gets one call at a time. So an attachment lists every lease that was delivered
before it, and the leader can safely send the rest again.
"""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from raftsched import limits
from raftsched.concurrency import Tasks, Wakeup
from raftsched.core.api import Outcome, Priority, WorkClass, decode_spec, lane_of
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.dispatcher import Dispatcher
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.gateway.dispatch.task_selection import Wants, WorkerDemand, work_class_of
from raftsched.node.messages import (
    Attach,
    Deliveries,
    Delivery,
    Lease,
    Subscription,
    TaskName,
    addressee,
)
from raftsched.node.node import Node

MAX_LEASE_TASKS = 2000  # in one round
RETRY_S = 0.05


@dataclass(frozen=True)
class WorkerInfo:
    tenants: ServedTenants
    session_id: str
    name: str
    queues: tuple[str, ...]
    types: frozenset[str]
    lease_us: int
    allowed_queues: tuple[str, ...] = ()  # by its token; empty for all
    is_lasting: bool = True  # It chose its session's id, so a broadcast can count on it.
    host: str = ""

    @property
    def repertoire(self) -> Subscription | None:
        types = tuple(sorted(self.types))
        return Subscription(self.tenants.names, self.queues, types) if self.is_lasting else None


@dataclass(slots=True)
class Holding:
    """A session's leases in one partition, by token."""

    partition: int
    attachment: int
    is_attached: bool = False
    is_busy: bool = False
    is_attaching: bool = False
    wants: dict[bytes, int] = field(default_factory=dict)  # of the call under way
    unreported: dict[int, TaskName] = field(default_factory=dict)
    reported: dict[int, TaskName] = field(default_factory=dict)  # until the receipt
    withheld: set[int] = field(default_factory=set)  # leased ahead, and not yet due
    exclusive: set[int] = field(default_factory=set)
    alone: set[int] = field(default_factory=set)
    critical: set[int] = field(default_factory=set)
    limited: set[int] = field(default_factory=set)
    stopping: set[int] = field(default_factory=set)  # told to stop, and still running

    def unmark(self, tokens: Collection[int]) -> None:
        kinds = self.exclusive, self.alone, self.critical, self.limited
        for marked in self.withheld, self.stopping, *kinds:
            if marked:
                marked.difference_update(tokens)


class WorkerFeed:
    def __init__(
        self,
        node: Node,
        exchange: Dispatcher,
        worker: WorkerInfo,
        stream_number: int,
        tasks: Tasks,
        deliver: Callable[[list[Delivery]], None],
        revoke: Callable[[TaskName, int, Outcome], None],
    ) -> None:
        self.worker = worker
        self.session = worker.tenants.session(worker.session_id)
        self.holdings = {p: Holding(p, self._nonce(node)) for p in node.topology.map.partitions}
        self.slots = self.prefetch = self.reserved = 0
        self.is_draining = False
        self.changed = Wakeup()
        self._node = node
        self._clock = node.env.clock
        self._exchange = exchange
        self._stream_number = stream_number
        self._tasks = tasks
        self._deliver = deliver
        self._revoke = revoke
        self._queues = [(name, queue) for name in worker.tenants.names for queue in worker.queues]
        self._rotation = exchange.rotation(tuple(self._queues), worker.types)
        self._queues.append(("", addressee(self.session)))
        self._claimed: Wants = {}
        self._is_gathering = False
        self._due: list[Delivery] = []
        self._withheld: list[tuple[int, int, int, Delivery]] = []  # a heap, by monotonic time
        self._release: asyncio.TimerHandle | None = None
        exchange.join(self)

    def close(self) -> None:
        self._exchange.leave(self, self._queues)
        for partition, holding in self.holdings.items():
            self._exchange.give_back(partition, self._claimed.get(partition) or holding.wants)
        if self._release is not None:
            self._release.cancel()

    @property
    def leased(self) -> int:
        return sum(len(holding.unreported) for holding in self.holdings.values())

    @property
    def is_quiet(self) -> bool:
        """Nothing is on its way to the worker."""
        return not any(each.wants or each.withheld for each in self.holdings.values())

    def leased_of(self, tenant: str) -> int:
        names = (name for each in self.holdings.values() for name in each.unreported.values())
        return sum(own == tenant for own, _ in names)

    def hold(self, leases: Iterable[tuple[TaskName, int]]) -> None:
        for name, token in leases:
            self.holdings[self._node.router.partition_of(*name)].unreported[token] = name

    def note_stopping(self, name: TaskName, token: int) -> None:
        holding = self.holdings[self._node.router.partition_of(*name)]
        if token in holding.unreported:
            holding.stopping.add(token)

    def set_draining(self, is_draining: bool) -> None:
        """The leaders hear of it by the next attachment, so that no broadcast counts on it."""
        if is_draining != self.is_draining:
            self.is_draining = is_draining
            for partition in self.holdings:
                self.detach(partition)

    @property
    def is_attached(self) -> bool:
        """Every leader that can be reached knows how the worker stands."""
        return all(
            (each.is_attached and not each.is_attaching)
            or self._exchange.down_since(each.partition) is not None
            for each in self.holdings.values()
        )

    def detach(self, partition: int) -> None:
        self.holdings[partition].is_attached = False
        self.changed.notify()

    def take_turn(self) -> None:
        taken = sum(sum(each.wants.values()) for each in self.holdings.values()) + self.leased
        free_reserve = max(self.reserved - self._critical_taken(), 0) if self.reserved else 0
        free_slots = self.slots - taken - free_reserve
        room = min(free_slots + self.prefetch, MAX_LEASE_TASKS)
        if (room > 0 or free_reserve) and not self._claimed:
            holdings = self.holdings.values()
            self._claimed = self._exchange.claim(
                WorkerDemand(
                    self._queues,
                    self.worker.types,
                    {each.partition for each in holdings if each.is_attached and not each.is_busy},
                    room,
                    min(free_slots, room),
                    min(free_reserve, MAX_LEASE_TASKS),
                    any(each.alone for each in holdings),
                ),
                self._rotation,
            )
            if not self._claimed:
                self._exchange.wait_for_work(self, self._queues)
                return
            self.changed.notify()
        self._exchange.stop_waiting(self, self._queues)

    async def run_round(self, patience_s: float | None) -> bool:
        """Attach or lease, at several partitions at once. False if there was nothing to do.

        What comes back within the patience is delivered together, most urgent first.
        """
        calls = [
            self._start_attaching(holding)
            for holding in self.holdings.values()
            if not (holding.is_attached or holding.is_busy or holding.partition in self._claimed)
            and self._exchange.down_since(holding.partition) is None
        ]
        if not calls:
            self.take_turn()
        claimed, self._claimed = self._claimed, {}
        for partition, wants in claimed.items():
            holding = self.holdings[partition]
            holding.is_busy, holding.wants = True, wants
            max_bytes = limits.ANSWER_BUDGET_BYTES // len(claimed)
            calls.append(self._tasks.spawn(self._lease(holding, max_bytes)))
        if calls:
            self._exchange.stop_waiting(self, self._queues)
            self._is_gathering = True
            await asyncio.wait(calls, timeout=patience_s)
            self._is_gathering = False
            self._flush()
        return bool(calls)

    def _critical_taken(self) -> int:
        return sum(
            len(each.critical)
            + sum(
                n for lane, n in each.wants.items() if lane_of(lane).priority == Priority.CRITICAL
            )
            for each in self.holdings.values()
        )

    def _start_attaching(self, holding: Holding) -> "asyncio.Task[None]":
        holding.is_busy = holding.is_attaching = True
        return self._tasks.spawn(self._attach(holding))

    async def _attach(self, holding: Holding) -> None:
        worker, is_done = self.worker, False
        try:
            async with self._exchange.attaching:
                # Set before the call, so that a notice that comes during it is not lost.
                holding.attachment, holding.is_attached = self._nonce(self._node), True
                request = Attach(
                    self.session,
                    worker.lease_us,
                    self._stream_number,
                    holding.attachment,
                    holding.unreported | holding.reported,
                    MAX_LEASE_TASKS,
                    limits.ANSWER_BUDGET_BYTES,
                    Subscription((), (), ()) if self.is_draining else worker.repertoire,
                )
                attached = await self._node.router.try_leader(holding.partition, request)
        except Unavailable:
            await asyncio.sleep(RETRY_S)
        else:
            holding.exclusive = set(attached.exclusive).intersection(holding.unreported)
            holding.alone.update(set(attached.alone).intersection(holding.unreported))
            holding.critical.update(set(attached.critical).intersection(holding.unreported))
            for token, outcome in attached.ended.items():
                self._end(holding, token, outcome)
            self._take(holding, attached.missing)
            is_done = not attached.more_missing
            if not (is_done or attached.missing.tasks):
                await asyncio.sleep(RETRY_S)
        holding.is_attached &= is_done
        self._call_ended(holding)

    async def _lease(self, holding: Holding, max_bytes: int) -> None:
        name, known = self.worker.name, self._exchange.version(holding.partition)
        request = Lease(self.session, holding.attachment, name, holding.wants, max_bytes, known)
        try:
            leases = await self._node.router.try_leader(holding.partition, request)
        except Unavailable:
            leases = None
        self._refund(holding.wants, leases.deliveries.tasks if leases else [])
        if leases is None:
            holding.is_attached = False
            self._exchange.give_back(holding.partition, holding.wants)
        else:
            self._take(holding, leases.deliveries)
            self._exchange.update(holding.partition, leases.offers)
        self._call_ended(holding)

    def _refund(self, wants: dict[bytes, int], got: list[Delivery]) -> None:
        """A turn that brought no task is not used up."""
        if len(got) < sum(wants.values()):
            missed: Counter[WorkClass] = Counter()
            for lane, count in wants.items():
                missed[work_class_of(lane_of(lane))] += count
            for encoded, count in Counter(each.spec for each in got).items():
                spec = decode_spec(encoded)
                missed[WorkClass(spec.tenant, spec.queue, spec.priority, spec.type)] -= count
            for place, count in missed.items():
                self._rotation.refund(place, count)

    def _call_ended(self, holding: Holding) -> None:
        holding.is_busy = holding.is_attaching = False
        holding.wants = {}
        if not self._is_gathering:
            self._flush()
        self.changed.notify()

    def _end(self, holding: Holding, token: int, outcome: Outcome) -> None:
        if token in holding.withheld:  # The worker never saw it.
            holding.unmark([token])
            del holding.unreported[token]
            holding.is_attached = False  # The next attachment tells the leader so.
        elif token in holding.unreported:
            self._revoke(holding.unreported[token], token, outcome)

    def _take(self, holding: Holding, deliveries: Deliveries) -> None:
        # The leader's reading is short by however long its answer took to get here.
        own_reading_us = self._node.peers.clocks.cluster_time_us(deliveries.voters) or 0
        cluster_us = max(deliveries.cluster_time_us, own_reading_us)
        now_us = self._clock.monotonic_us()
        tasks = deliveries.tasks
        holding.alone.update([each.token for each in tasks if each.alone])
        self._mark(holding, tasks)
        self._due += [each for each in tasks if each.due_us <= cluster_us]
        for each in [each for each in tasks if each.due_us > cluster_us]:
            holding.withheld.add(each.token)
            release_us = now_us + each.due_us - cluster_us
            heapq.heappush(self._withheld, (release_us, holding.partition, each.token, each))
        if holding.withheld:
            self._release_due()

    def _mark(self, holding: Holding, tasks: list[Delivery]) -> None:
        specs = {encoded: decode_spec(encoded) for encoded in {each.spec for each in tasks}}
        holding.unreported.update({t.token: (specs[t.spec].tenant, t.id) for t in tasks})
        is_limited = self._exchange.policy.is_limited
        for marked, own in (
            (holding.exclusive, {e for e, s in specs.items() if s.exclusive}),
            (holding.critical, {e for e, s in specs.items() if s.priority is Priority.CRITICAL}),
            (
                holding.limited,
                {e for e, s in specs.items() if is_limited(s.tenant, s.queue, s.type)},
            ),
        ):
            if own:
                marked.update(each.token for each in tasks if each.spec in own)

    def _release_due(self) -> None:
        now_us, released = self._clock.monotonic_us(), []
        while self._withheld and self._withheld[0][0] <= now_us:
            _, partition, token, delivery = heapq.heappop(self._withheld)
            if token in self.holdings[partition].withheld:
                self.holdings[partition].withheld.remove(token)
                released.append(delivery)
        if self._release is not None:
            self._release.cancel()
        if self._withheld:
            # The loop's timers count whole milliseconds.
            wait_s = max(self._withheld[0][0] - now_us, 1000) / limits.SECOND_US
            self._release = asyncio.get_running_loop().call_later(wait_s, self._release_due)
        if released:
            self._deliver(released)
            self.changed.notify()

    def _flush(self) -> None:
        if self._due:
            due, self._due = self._due, []
            due.sort(key=attrgetter("due_us"))
            priorities = {spec: decode_spec(spec).priority for spec in {each.spec for each in due}}
            if len(priorities) > 1:
                due.sort(key=lambda each: priorities[each.spec])
            self._deliver(due)

    @staticmethod
    def _nonce(node: Node) -> int:
        return node.env.random.getrandbits(62) + 1
