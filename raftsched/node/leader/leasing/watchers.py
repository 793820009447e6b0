"""Chooses which gateways hear of a change in a partition's offers.

Every gateway that has workers keeps a long poll open. Answering them all would make each race for
the same task, so the cost of a task would grow with the cluster. Instead:

- New tasks are offered to just enough gateways, among those whose statuses show room for them. If
  one declines or stays silent, more are tried, and soon all. So tasks that have to wait are known
  everywhere, and each worker chooses among them by priority and fair shares.
- A gateway that knows of a lane is told at once when it empties.
- Other changes to such a lane go to a few gateways in turn. An outdated count strands nothing,
  since a gateway with room asks anyway, and the answer corrects it.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from raftsched.concurrency import resolve
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.tasks.spec import Lane, lane_of
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.leasing.messages import NO_VERSION, Offers, Room, Version, WatchOffers
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group

LONGEST_WATCH_S = 300
# A gateway that has not asked for the tasks in time counts as having declined them. It has as long
# as two grants take, within these bounds, since on busy nodes a hasty second try only adds load.
SHORTEST_PATIENCE_S = 0.02
LONGEST_PATIENCE_S = 0.2
# Each miss doubles the number of gateways that are tried. After this many, all are.
MAX_MISSES = 3
UPDATES_A_CHANGE = 2
# More lanes than this that change together are announced to all, without being read first.
MAX_LANES_A_STEP = 200


@dataclass(slots=True)
class _Watcher:
    poll: "asyncio.Future[None] | None" = None
    is_due: bool = True  # Its poll is to be answered, now or as soon as it comes.
    version: Version = NO_VERSION  # of the last offers that it was sent
    knows: set[bytes] = field(default_factory=set)  # lanes that it was told have tasks
    # Those of them that came with leases. Such an answer is dropped if its worker has just left.
    may_have_missed: set[bytes] = field(default_factory=set)

    def tell(self) -> None:
        self.is_due = True
        if self.poll is not None:
            resolve(self.poll, None)

    def lacks(self, lane: bytes) -> bool:
        return not self.is_due and (lane not in self.knows or lane in self.may_have_missed)


@dataclass(slots=True)
class _Search:
    """Finds takers for a lane's tasks. It ends when the lane is empty or all gateways know it."""

    start: int  # where it begins in the list of gateways
    timer: asyncio.TimerHandle | None = None
    offered: set[NodeId] = field(default_factory=set)
    declined: set[NodeId] = field(default_factory=set)
    misses: int = 0


class Watchers:
    """`count_ready` says how many of a lane's tasks are on offer."""

    def __init__(self, group: Group, time: LeaderTime, count_ready: Callable[[bytes], int]) -> None:
        self._group = group
        self._host = group.host
        self._time = time
        self._policy = DispatchPolicy(group.host.settings)
        self._count_ready = count_ready
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[NodeId, _Watcher] = {}
        self._changed: dict[bytes, None] = {}
        self._version = NO_VERSION
        self._counts: dict[bytes, int] = {}  # of the lanes with tasks, at their last change
        self._searches: dict[bytes, _Search] = {}
        self._next_step: asyncio.Handle | None = None
        # How many of a lane's tasks the requests that are being served ask for.
        self.count_asked: Callable[[bytes], int] = lambda _: 0
        self.grant_s = 0.0  # how long the latest grant took to commit

    async def wait(self, gateway: NodeId, watch: WatchOffers, *, is_behind: bool) -> bool:
        """Waits until the gateway should be answered. False if it has given up on this poll."""
        if (watcher := self._watchers.get(gateway)) is None:
            watcher = self._add(gateway)
        if watcher.poll is not None:
            resolve(watcher.poll, None)
        for lane in watch.declined:
            if (search := self._searches.get(lane)) and gateway in search.offered:
                self._miss(lane, search, [gateway])
        watcher.poll = poll = self._loop.create_future()
        if not (is_behind or watcher.is_due):
            timer = self._loop.call_later(LONGEST_WATCH_S, resolve, poll, None)
            try:
                await poll
            finally:
                timer.cancel()
        if watcher.poll is not poll:
            return False
        watcher.poll, watcher.is_due = None, False
        return True

    def note_sent(self, gateway: NodeId, offers: Offers, *, with_leases: bool) -> None:
        if (watcher := self._watchers.get(gateway)) is None:
            return  # Its first poll is answered at once.
        if offers.since == NO_VERSION:
            watcher.knows.clear()
        filled = [lane for lane, ranges in offers.lanes.items() if ranges]
        if with_leases:
            watcher.may_have_missed.update(set(filled) - watcher.knows)
            watcher.may_have_missed.difference_update(offers.lanes.keys() - filled)
        else:
            watcher.may_have_missed.clear()
        watcher.knows.difference_update(offers.lanes)
        watcher.knows.update(filled)
        watcher.version = offers.version
        if offers.has_more:
            watcher.tell()

    def note_change(self, lanes: Iterable[bytes], version: Version) -> None:
        self._changed.update(dict.fromkeys(lanes))
        self._version = version
        if self._next_step is None:
            self._next_step = self._loop.call_soon(self._group.guard, self._step)

    def tell(self, gateway: NodeId) -> None:
        if watcher := self._watchers.get(gateway):
            watcher.tell()

    def tell_all(self) -> None:
        for watcher in self._watchers.values():
            watcher.tell()

    def close(self) -> None:
        if self._next_step is not None:
            self._next_step.cancel()
        for lane in list(self._searches):
            self._end_search(lane)
        self.tell_all()

    def _add(self, gateway: NodeId) -> _Watcher:
        """Gateway-only nodes may come and go without end, so those that have left are dropped."""
        staying = {self._host.topology.me, *self._host.peers.known}
        for departed in [each for each in self._watchers if each not in staying]:
            self._watchers.pop(departed).tell()
        watcher = self._watchers[gateway] = _Watcher()
        return watcher

    def _step(self) -> None:
        changed, self._changed, self._next_step = self._changed, {}, None
        if (
            len(changed) > MAX_LANES_A_STEP
            # Between distant nodes, a second try would cost a task more time than a race does.
            or self._time.round_trip_us() > 0
            # Release 0.1.0 reports no room.
            or self._host.peers.formats.in_use < 2
            # Such tasks wait for permits and not for room, and each gateway must know what waits.
            or any(map(self._needs_permits, changed))
        ):
            self.tell_all()
        watchers = self._watchers.values()
        for lane in changed:
            before = self._counts.pop(lane, 0)
            if all(each.is_due for each in watchers) or not (count := self._count_ready(lane)):
                self._end_search(lane)
                for watcher in watchers:
                    if lane in watcher.knows:
                        watcher.tell()
                continue
            self._counts[lane] = count
            if count > before or any(each.lacks(lane) for each in watchers):
                self._search(lane)
            self._update_some(lane)

    def _needs_permits(self, index: bytes) -> bool:
        lane = lane_of(index)
        return bool(self._policy.limited_scopes(lane.tenant, (lane.queue, lane.type)))

    def _update_some(self, lane: bytes) -> None:
        """Tells the gateways whose view of the lane is oldest."""
        outdated = [
            each
            for each in self._watchers.values()
            if lane in each.knows and each.version < self._version and not each.is_due
        ]
        for watcher in sorted(outdated, key=lambda each: each.version)[:UPDATES_A_CHANGE]:
            watcher.tell()

    def _search(self, lane: bytes) -> None:
        if (search := self._searches.get(lane)) is None:
            search = self._searches[lane] = _Search(self._host.env.random.getrandbits(16))
        if search.timer is None:
            patience_s = min(max(2 * self.grant_s, SHORTEST_PATIENCE_S), LONGEST_PATIENCE_S)
            time_out = partial(self._time_out, lane, search)
            search.timer = self._loop.call_later(patience_s, self._group.guard, time_out)
        if (unasked := self._count_ready(lane) - self.count_asked(lane)) <= 0:
            return
        chosen: set[NodeId] = set()
        for gateway, room in self._rooms(lane_of(lane), search):
            chosen.add(gateway)
            self._watchers[gateway].tell()
            unasked -= room
            if unasked <= 0 and len(chosen) >= 2**search.misses:
                break
        search.offered |= chosen
        if unasked > 0:
            self._end_search(lane)
            for watcher in self._watchers.values():
                if watcher.lacks(lane):
                    watcher.tell()

    def _rooms(self, lane: Lane, search: _Search) -> Iterator[tuple[NodeId, int]]:
        """The gateways to try, with how many tasks each can take. Free slots come first."""
        if search.misses >= MAX_MISSES:
            return
        gateways, me = list(self._watchers), self._host.topology.me
        start = search.start % len(gateways)
        # This node's own gateway is first, since it is reached without a message.
        order = [me] * (me in self._watchers) + gateways[start:] + gateways[:start]
        prefetching = []
        for gateway in dict.fromkeys(order):
            if gateway not in search.declined:
                room = self._host.rooms.for_lane(self._totals_at(gateway), lane)
                if room.slots:
                    yield gateway, room.tasks
                elif room.tasks:
                    prefetching.append((gateway, room.tasks))
        yield from prefetching

    def _totals_at(self, gateway: NodeId) -> dict[int, Room]:
        if gateway == self._host.topology.me:
            return self._host.rooms.own
        status = self._host.topology.statuses.get(gateway)
        return status.room if status and self._host.peers.is_reachable(gateway) else {}

    def _time_out(self, lane: bytes, search: _Search) -> None:
        search.timer = None
        if not (count := self._count_ready(lane)):
            self._end_search(lane)
        elif count > self.count_asked(lane):
            self._miss(lane, search, list(search.offered))
        else:
            self._search(lane)

    def _miss(self, lane: bytes, search: _Search, gateways: list[NodeId]) -> None:
        search.offered.difference_update(gateways)
        search.declined.update(gateways)
        search.misses += 1
        self._search(lane)

    def _end_search(self, lane: bytes) -> None:
        if (search := self._searches.pop(lane, None)) and search.timer is not None:
            search.timer.cancel()
