"""Leases tasks for one worker session, and tracks the leases that the worker holds.

Before it leases from a partition, the session attaches to the leader: it lists the leases that it
holds, and the leader answers with those that have ended or never arrived. It attaches again
whenever the two may disagree, such as after a change of leader. Where it has no lease there is
nothing to compare, so it attaches only with its first request for tasks, in the same call.

Only one call to each partition is under way at a time. An attachment therefore lists every lease
that was delivered before it, and the leader can safely send the others again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from raftsched import limits
from raftsched.concurrency import Tasks, Wakeup
from raftsched.core.api import Outcome, Priority, WorkClass, decode_spec, lane_of
from raftsched.errors import Unavailable
from raftsched.gateway.dispatch.batches import WorkerBatches
from raftsched.gateway.dispatch.credit import WorkerCredit
from raftsched.gateway.dispatch.dispatcher import Dispatcher
from raftsched.gateway.dispatch.due_tasks import DueTasks
from raftsched.gateway.dispatch.holdings import HeldLeases, Holdings, nonce
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.gateway.dispatch.task_selection import LaneCounts, WorkerDemand, work_class_of
from raftsched.node.leader.leasing.messages import (
    Attach,
    Deliveries,
    Delivery,
    Lease,
    OpenStream,
    Pushed,
    Room,
    Subscription,
    TaskName,
    addressee,
)
from raftsched.node.leader.leasing.rooms import NO_ROOM
from raftsched.node.leader.leasing.roster import superseded
from raftsched.node.node import Node

MAX_LEASE_TASKS = 2000  # in one round
RETRY_S = 0.05
# In a cluster of up to this many partitions, a worker with room to give each one credit attaches to
# all. In a larger one, a session with more records than this forgets the idle ones.
FEW_PARTITIONS = 32

_DRAINING = Subscription((), (), ())


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker said of itself when it connected, after validation."""

    tenants: ServedTenants
    session_id: str
    name: str
    queues: tuple[str, ...]
    types: frozenset[str]
    lease_us: int
    allowed_queues: tuple[str, ...] = ()  # the queues that its token covers; empty for all
    # The worker chose its own session id, so the session lasts and can be sent broadcasts.
    has_stable_session: bool = True
    host: str = ""

    @property
    def subscription(self) -> Subscription | None:
        types = tuple(sorted(self.types))
        return (
            Subscription(self.tenants.names, self.queues, types)
            if self.has_stable_session
            else None
        )


class WorkerLeaser:
    """Keeps one worker supplied with tasks, for a stream or for one LeaseTasks call.

    Its owner sets `slots`, `prefetch` and `reserved`, and calls `run_round` whenever `changed` is
    notified. Tasks go to `deliver` once they are due, and leases that have ended go to `revoke`.
    """

    def __init__(
        self,
        node: Node,
        dispatcher: Dispatcher,
        worker: WorkerInfo,
        stream_number: int,
        tasks: Tasks,
        deliver: Callable[[list[Delivery]], None],
        revoke: Callable[[TaskName, int, Outcome], None],
    ) -> None:
        self.worker = worker
        self.session = worker.tenants.session(worker.session_id)
        self.by_partition = Holdings(node)
        self.slots = self.prefetch = self.reserved = 0
        self.batches = WorkerBatches(self.by_partition)
        self.beats = 0  # the heartbeats so far
        self.is_draining = False
        self.is_backed_up = False  # The worker is slow to read its tasks, so it gets no more.
        self.changed = Wakeup()
        self._credit = WorkerCredit(
            node, self.session, worker.name, self.detach, self.changed.notify
        )
        self._node = node
        self._dispatcher = dispatcher
        self._stream_number = stream_number
        self._stream_id = 0  # Only a stream has one, and can take tasks at any moment.
        self._checksum = 0  # of a stream's subscription
        self._room = NO_ROOM  # as the node's status counts it
        self._tasks = tasks
        self._revoke = revoke
        self._queues = [(name, queue) for name in worker.tenants.names for queue in worker.queues]
        self._rotation = dispatcher.rotation(tuple(self._queues), worker.types)
        # Copies of a broadcast are offered in a queue that only this session serves.
        self._queues.append(("", addressee(self.session)))
        self._claimed: LaneCounts = {}
        self._is_gathering = False
        self._outgoing = DueTasks(node, self.by_partition, deliver, self.changed)
        dispatcher.join(self)

    def open_stream(self) -> None:
        self._stream_id = nonce(self._node)
        self._checksum = serves.checksum if (serves := self.worker.subscription) else 0
        self._introduce()

    def close(self) -> None:
        self._dispatcher.leave(self, self._queues)
        self._dispatcher.introductions.remove(self._stream_id)
        self._credit.close()
        self._show_room(0, 0)
        self._checksum = 0
        asked = {each.partition: each.wants for each in self.by_partition.values() if each.wants}
        for partition, wants in (asked | self._claimed).items():
            self._dispatcher.release_claim(partition, wants)
        self._outgoing.close()

    @property
    def leased(self) -> int:
        return sum(len(held.unreported) for held in self.by_partition.values())

    @property
    def is_quiet(self) -> bool:
        """Whether no task can be on its way, and none is being kept until it is due."""
        all_held = self.by_partition.values()
        return not (self._credit.lent or any(each.wants or each.withheld for each in all_held))

    def follow_splits(self) -> None:
        self.by_partition.follow_splits()
        self.changed.notify()

    def set_draining(self, is_draining: bool) -> None:
        """Tells the leaders of a change, so that they know whether to send it broadcasts."""
        if is_draining != self.is_draining:
            self.is_draining = is_draining
            self._introduce()
            for partition in self.by_partition:
                self.detach(partition)

    def require_latest(self) -> None:
        if not self._node.host.roster.is_latest(self.session, self._stream_number):
            raise superseded()

    @property
    def is_attached(self) -> bool:
        """Whether every leader that can be reached knows the session as it is now."""
        return self._dispatcher.introductions.is_known(self._stream_id) and all(
            (each.is_attached and not each.is_attaching) or each.partition in self._dispatcher.down
            for each in self.by_partition.values()
        )

    def detach(self, partition: int) -> None:
        self.by_partition.at(partition).is_attached = False
        self.changed.notify()

    def find_leader(self, partition: int) -> None:
        """The partition has a new leader, or one that was out of touch."""
        if (held := self.by_partition.get(partition)) and not self._forget_if_idle(held):
            held.is_attached = False
        self.changed.notify()

    def lose_leader(self, partition: int) -> None:
        self._credit.write_off(partition)

    def take_pushed(self, pushed: Pushed) -> None:
        held = self.by_partition.get(pushed.partition)
        # An attachment that is under way does not list these tasks, and so will bring them.
        if held and pushed.attachment == held.attachment and self._credit.accept(pushed):
            self._take(held, pushed.deliveries)
            self._outgoing.flush()

    def expect_released(self, partition: int) -> None:
        """Gives credit to a partition that is about to get a result which may release a task."""
        if self._may_lend() and self._free_slots()[0] > 0 and not self._waiting_at():
            self._credit.lend_one(partition)

    def claim_tasks(self) -> None:
        """Claims ready tasks for the worker's free room, or joins the waiting workers."""
        free_slots, free_reserve = self._free_slots()
        room = min(free_slots + self.prefetch, MAX_LEASE_TASKS)
        if self.is_backed_up:
            room = free_reserve = 0
        waiting_at, lent, claimed = self._waiting_at(), self._credit.lent, 0
        batches = None
        if self.batches:
            most = 0 if self.is_backed_up or not self.slots else MAX_LEASE_TASKS
            batches = self.batches.demand(self._claimed, self.slots, most)
        has_room = room > 0 or free_reserve or (room == 0 and batches and batches.is_gathering)
        if waiting_at and has_room and not self._claimed:
            self._claimed = self._dispatcher.claim(
                WorkerDemand(
                    self._queues,
                    self.worker.types,
                    set(filter(self._may_ask, waiting_at)),
                    room,
                    min(free_slots, room),
                    min(free_reserve, MAX_LEASE_TASKS),
                    any(each.alone for each in self.by_partition.values()),
                    batches,
                ),
                self._rotation,
            )
            if self._claimed:
                self.changed.notify()
                waiting_at = self._waiting_at()
                claimed = sum([sum(lanes.values()) for lanes in self._claimed.values()])
        # Credit is room too, since it is recalled for tasks that are offered.
        self._show_room(free_slots + lent - claimed, room + lent - claimed)
        self._adjust_credit(free_slots, waiting_at)
        if not self._claimed and (has_room or self._credit.lent):
            self._dispatcher.wait_for_work(self, self._queues)
        else:
            self._dispatcher.stop_waiting(self, self._queues)

    async def run_round(self, timeout_s: float | None) -> bool:
        """Attaches or leases, at several partitions at once. False if there was nothing to do.

        Tasks that arrive within the timeout are delivered together, most urgent first.
        """
        self._choose_partitions()
        calls = [
            self._start_attaching(held)
            for held in self.by_partition.values()
            if not (held.is_attached or held.is_busy or held.partition in self._claimed)
            and held.partition not in self._dispatcher.down
        ]
        is_attaching = bool(calls)
        if not is_attaching:
            self.claim_tasks()
        claimed, self._claimed = self._claimed, {}
        for partition, wants in claimed.items():
            is_first = partition not in self.by_partition
            held = self.by_partition.at(partition)
            held.is_busy, held.wants = True, wants
            held.is_attached |= is_first
            max_bytes = limits.ANSWER_BUDGET_BYTES // len(claimed)
            calls.append(self._tasks.spawn(self._lease(held, max_bytes, is_first=is_first)))
        # If every task has a free slot, their order does not matter, and none need wait for others.
        has_slots = not is_attaching and self._free_slots()[0] > 0 and not self._waiting_at()
        if calls and not (has_slots and timeout_s is not None):
            self._dispatcher.stop_waiting(self, self._queues)
            self._is_gathering = True
            await asyncio.wait(calls, timeout=timeout_s)
            self._is_gathering = False
            self._outgoing.flush()
        return bool(calls)

    def _show_room(self, slots: int, tasks: int) -> None:
        room = Room(min(max(slots, 0), tasks), tasks) if tasks > 0 else NO_ROOM
        if self._checksum and room != self._room:
            self._node.host.rooms.change(self._checksum, self._room, room)
            self._room = room

    def _introduce(self) -> None:
        if serves := self._subscription:
            lease_us, number = self.worker.lease_us, self._stream_number
            stream = OpenStream(self.session, lease_us, number, self._stream_id, serves)
            self._dispatcher.introductions.add(stream)

    @property
    def _subscription(self) -> Subscription | None:
        return _DRAINING if self.is_draining else self.worker.subscription

    @property
    def _attaches_everywhere(self) -> bool:
        if self._node.peers.formats.in_use < 2:
            return True
        if not self._stream_id:  # An earlier LeaseTasks call may have lost its answer, anywhere.
            return self.worker.has_stable_session
        room = self.slots + self.prefetch
        return len(self._node.topology.map.partitions) <= min(room, FEW_PARTITIONS)

    def _choose_partitions(self) -> None:
        """Adds the records of partitions to attach to, or forgets those that are not needed."""
        if self._attaches_everywhere:
            if len(self.by_partition) < len(partitions := self._node.topology.map.partitions):
                for partition in partitions:
                    self.by_partition.at(partition)
        elif len(self.by_partition) > FEW_PARTITIONS:
            for held in list(self.by_partition.values()):
                self._forget_if_idle(held)

    def _forget_if_idle(self, held: HeldLeases) -> bool:
        if self._node.peers.formats.in_use < 2:
            return False
        if is_idle := held.is_idle and not self._credit.was_given(held.partition):
            del self.by_partition[held.partition]
            self._credit.forget(held.partition)
        return is_idle

    def _may_ask(self, partition: int) -> bool:
        if held := self.by_partition.get(partition):
            return held.is_attached and not held.is_busy
        return not self._attaches_everywhere

    def _free_slots(self) -> tuple[int, int]:
        """The slots that no task, request or credit has taken: the ordinary, and the reserved."""
        taken = self._credit.lent + sum(
            [len(each.unreported) + sum(each.wants.values()) for each in self.by_partition.values()]
        )
        taken += sum([sum(lanes.values()) for lanes in self._claimed.values()])
        if self.batches:
            taken -= self.batches.tasks_without_slots(self._claimed)
        free_reserve = max(self.reserved - self._critical_taken(), 0) if self.reserved else 0
        return self.slots - taken - free_reserve, free_reserve

    def _waiting_at(self) -> set[int]:
        return self._dispatcher.partitions_with_tasks(self._queues, self.worker.types)

    def _may_lend(self) -> bool:
        is_ready = self._stream_id > 0 and not self.is_backed_up
        return is_ready and self._node.peers.formats.in_use >= 2

    def _adjust_credit(self, free_slots: int, waiting_at: set[int]) -> None:
        """Lends room while no task waits for this worker, and recalls it for one that does."""
        credit, room = self._credit, free_slots + self.prefetch
        if waiting_at:
            records = map(self.by_partition.get, waiting_at)
            if credit.lent and not all(held and held.is_busy for held in records):
                credit.recall()
        elif room < 0 and credit.lent:
            credit.shrink(room, len(self._node.topology.map.partitions))
        elif free_slots + credit.lent > 0 and not self._claimed and self._may_lend():
            credit.top_up(room, len(self._node.topology.map.partitions))

    def _critical_taken(self) -> int:
        tasks = sum(
            len(each.critical)
            + sum(n for i, n in each.wants.items() if lane_of(i).priority == Priority.CRITICAL)
            for each in self.by_partition.values()
        )
        return tasks - self.batches.critical_without_slots() if self.batches else tasks

    def _start_attaching(self, held: HeldLeases) -> "asyncio.Task[None]":
        held.is_busy = held.is_attaching = True
        return self._tasks.spawn(self._attach(held))

    def _attach_request(self, held: HeldLeases) -> Attach:
        return Attach(
            self.session,
            self.worker.lease_us,
            self._stream_number,
            held.attachment,
            held.unreported | held.reported,
            MAX_LEASE_TASKS,
            limits.ANSWER_BUDGET_BYTES,
            self._subscription,
            self._stream_id,
        )

    async def _attach(self, held: HeldLeases) -> None:
        is_done = False
        try:
            async with self._dispatcher.attaching:
                # Set before the call, so that a `detach` during the call is not lost.
                held.attachment, held.is_attached = nonce(self._node), True
                request = self._attach_request(held)
                attached = await self._node.router.try_leader(held.partition, request)
        except Unavailable:
            await asyncio.sleep(RETRY_S)
        else:
            held.exclusive = set(attached.exclusive).intersection(held.unreported)
            held.alone.update(set(attached.alone).intersection(held.unreported))
            held.critical.update(set(attached.critical).intersection(held.unreported))
            for token, outcome in attached.ended.items():
                self._end(held, token, outcome)
            self._take(held, attached.missing)
            is_done = not attached.more_missing
            if not (is_done or attached.missing.tasks):
                await asyncio.sleep(RETRY_S)
        held.is_attached &= is_done
        if held.is_attached:
            self._credit.open(held.partition, held.attachment)
        else:
            self._credit.forget(held.partition)
        self._call_ended(held)

    async def _lease(self, held: HeldLeases, max_bytes: int, *, is_first: bool) -> None:
        name, known = self.worker.name, self._dispatcher.version(held.partition)
        request = Lease(self.session, held.attachment, name, held.wants, max_bytes, known)
        if is_first:
            request.attach = self._attach_request(held)
        try:
            leases = await self._node.router.try_leader(held.partition, request)
        except Unavailable:
            leases = None
        self._refund(held.wants, leases.deliveries.tasks if leases else [])
        if leases is None:
            held.is_attached = False
            self._dispatcher.release_claim(held.partition, held.wants)
        else:
            if is_first:
                self._credit.open(held.partition, held.attachment)
            self._take(held, leases.deliveries)
            self._dispatcher.update(held.partition, leases.offers)
        self._call_ended(held)

    def _refund(self, wants: dict[bytes, int], got: list[Delivery]) -> None:
        """Gives the rotation back the turns of tasks that were claimed but not leased."""
        if len(got) < sum(wants.values()):
            missed: Counter[WorkClass] = Counter()
            for lane, count in wants.items():
                missed[work_class_of(lane_of(lane))] += count
            for encoded, count in Counter(each.spec for each in got).items():
                spec = decode_spec(encoded)
                missed[WorkClass(spec.tenant, spec.queue, spec.priority, spec.type)] -= count
            for work_class, count in missed.items():
                if work_class.type not in self.batches.types:  # A whole batch took one turn.
                    self._rotation.refund(work_class, count)

    def _call_ended(self, held: HeldLeases) -> None:
        held.is_busy = held.is_attaching = False
        held.wants = {}
        if not self._is_gathering:
            self._outgoing.flush()
        self.changed.notify()

    def _end(self, held: HeldLeases, token: int, outcome: Outcome) -> None:
        """Handles a lease that the leader says has ended."""
        if token in held.withheld:  # The worker never saw it.
            held.unmark([token])
            del held.unreported[token]
            held.is_attached = False  # The next attachment tells the leader so.
        elif token in held.unreported:
            self._revoke(held.unreported[token], token, outcome)

    def _take(self, held: HeldLeases, deliveries: Deliveries) -> None:
        """Records new leases, and queues their tasks for the worker."""
        tasks = deliveries.tasks
        if held.partition in self.by_partition.split:
            # These may be from before a split, and the child's attachment brings its share again.
            owner = self._node.router.partition_of
            tasks = [t for t in tasks if owner(decode_spec(t.spec).tenant, t.id) == held.partition]
        held.alone.update([each.token for each in tasks if each.alone])
        held.releasing.update([t.token for t in tasks if t.workflow_context or t.tick_us])
        self._mark(held, tasks)
        self._outgoing.add(held, tasks, deliveries)

    def _mark(self, held: HeldLeases, tasks: list[Delivery]) -> None:
        specs = {encoded: decode_spec(encoded) for encoded in {each.spec for each in tasks}}
        held.unreported.update({t.token: (specs[t.spec].tenant, t.id) for t in tasks})
        is_limited = self._dispatcher.policy.is_limited
        if self.batches:
            self.batches.mark(held, tasks)
        for marked, own in (
            (
                held.releasing,
                {e for e, s in specs.items() if self._dispatcher.policy.is_ordered(s)},
            ),
            (held.exclusive, {e for e, s in specs.items() if s.exclusive}),
            (held.critical, {e for e, s in specs.items() if s.priority is Priority.CRITICAL}),
            (
                held.limited,
                {e for e, s in specs.items() if is_limited(s.tenant, s.queue, s.type)},
            ),
        ):
            if own:
                marked.update(each.token for each in tasks if each.spec in own)
