"""Gives partitions' leaders credit: standing permission to push tasks to one worker.

A leader with credit leases a task in the entry that makes it ready, which saves an offer, a request
and a commit; see `node/leader/leasing/credits.py`. Credit counts against the worker's room just as
tasks do, so all the leaders together cannot overfill it. The gateway recalls it when tasks that
are already waiting need that room.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from raftsched.errors import Unavailable
from raftsched.node.leader.leasing.messages import Pushed, SetCredit
from raftsched.node.node import Node

MAX_CREDIT = 32  # at each partition
# The leader expects to hear within `CONFIRM_WITHIN_S` that its pushes have arrived.
CONFIRM_AFTER_S = 0.5
# A leader that does not answer a recall by then no longer keeps the worker's room from the others.
RECALL_TIMEOUT_S = 0.5
# After a recall no credit is given for a while. The pause doubles if the credit was never used, so
# that a worker whose tasks all take the long path does not keep lending and recalling.
SHORTEST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 30


@dataclass(slots=True)
class _Account:
    """The credit at one partition. Both counts are totals since the session attached."""

    attachment: int
    limit: int = 0  # The leader pushes no more than this.
    received: int = 0
    was_given: bool = False
    is_calling: bool = False
    confirming: asyncio.TimerHandle | None = None


class WorkerCredit:
    """One worker's credit at all partitions.

    `detach` is called for a partition whose pushes may have been lost, and `changed` when room has
    come back or more credit may be due.
    """

    def __init__(
        self,
        node: Node,
        session: bytes,
        worker: str,
        detach: Callable[[int], None],
        changed: Callable[[], None],
    ) -> None:
        self._node = node
        self._session = session
        self._worker = worker
        self._detach = detach
        self._changed = changed
        self._loop = asyncio.get_running_loop()
        self._accounts: dict[int, _Account] = {}  # by partition
        self._pause: asyncio.TimerHandle | None = None
        self._pause_s = SHORTEST_PAUSE_S
        self.lent = 0  # how many more tasks may be pushed, by all leaders together

    def open(self, partition: int, attachment: int) -> None:
        """Starts from nothing, once the session has attached. That ended any earlier credit."""
        self.forget(partition)
        self._accounts[partition] = _Account(attachment)

    def forget(self, partition: int) -> None:
        if account := self._accounts.pop(partition, None):
            self.lent -= account.limit - account.received

    def was_given(self, partition: int) -> bool:
        """Whether the leader has a record of credit, even if none is left."""
        return partition in self._accounts and self._accounts[partition].was_given

    def write_off(self, partition: int) -> None:
        """Takes the room back from a leader that cannot be asked. Its pushes are now ignored."""
        if (account := self._accounts.get(partition)) and account.limit:
            self.forget(partition)
            self._begin_pause()
            self._detach(partition)

    def close(self) -> None:
        for partition, account in self._accounts.items():
            if account.limit > account.received:
                self._node.tasks.spawn(self._call(partition, account, 0))
        self._accounts, self.lent = {}, 0

    def accept(self, pushed: Pushed) -> bool:
        """Counts a push. If it is not accepted, the next attachment brings its tasks again."""
        account, count = self._accounts.get(pushed.partition), len(pushed.deliveries.tasks)
        if account is None or account.attachment != pushed.attachment:
            return False
        if account.received + count != pushed.total or pushed.total > account.limit:
            self.write_off(pushed.partition)
            return False
        account.received, self.lent = pushed.total, self.lent - count
        self._pause_s = SHORTEST_PAUSE_S
        if account.confirming is None:
            self._confirm_later(pushed.partition, account)
        if 2 * (account.limit - account.received) <= MAX_CREDIT:
            self._changed()
        return True

    def top_up(self, room: int, partitions: int) -> None:
        """Lends some of `room`, which is what the worker has besides its tasks and its credit."""
        if self._pause is not None or room <= 0:
            return
        share = _share(room + self.lent, partitions)
        for partition, account in self._accounts.items() if share else ():
            left = account.limit - account.received
            if 2 * left <= share and not account.is_calling and (more := min(share - left, room)):
                self._set(partition, account, left + more)
                room -= more

    def lend_one(self, partition: int) -> None:
        """Lets a result that is on its way to this partition take the next lease with it."""
        account = self._accounts.get(partition)
        if account and account.limit == account.received and not account.is_calling:
            self._set(partition, account, 1)

    def shrink(self, room: int, partitions: int) -> None:
        """Lowers the credit after the worker's capacity has fallen, which made `room` negative."""
        self._lower(_share(max(room + self.lent, 0), partitions))

    def recall(self) -> None:
        self._lower(0)
        self._begin_pause()

    def _begin_pause(self) -> None:
        if self._pause is None:
            self._pause = self._loop.call_later(self._pause_s, self._resume)
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def _resume(self) -> None:
        self._pause = None
        self._changed()

    def _lower(self, count: int) -> None:
        for partition, account in self._accounts.items():
            if account.limit - account.received > count and not account.is_calling:
                self._set(partition, account, count)

    def _confirm_later(self, partition: int, account: _Account) -> None:
        account.confirming = self._loop.call_later(
            CONFIRM_AFTER_S, self._confirm, partition, account
        )

    def _confirm(self, partition: int, account: _Account) -> None:
        if self._accounts.get(partition) is not account:
            return
        if account.is_calling:
            self._confirm_later(partition, account)
        else:
            self._set(partition, account, account.limit - account.received)

    def _set(self, partition: int, account: _Account, count: int) -> None:
        """Room that is lent is taken at once. Room that is recalled is free only on the answer."""
        if account.confirming is not None:
            account.confirming.cancel()
        limit = account.received + count
        self.lent += max(limit - account.limit, 0)
        account.limit = max(limit, account.limit)
        account.was_given, account.is_calling, account.confirming = True, True, None
        self._node.tasks.spawn(self._call(partition, account, limit))

    async def _call(self, partition: int, account: _Account, limit: int) -> None:
        request, pushed = SetCredit(self._session, account.attachment, self._worker, limit), None
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(RECALL_TIMEOUT_S):
                pushed = await self._node.router.try_leader(partition, request)
        if self._accounts.get(partition) is not account:
            return
        if pushed is None or pushed > account.received:
            self.write_off(partition)
            return
        limit = max(limit, account.received)
        self.lent -= account.limit - limit
        account.limit, account.is_calling = limit, False
        self._changed()


def _share(room: int, partitions: int) -> int:
    """The credit for each partition. Half of the room is kept for tasks that are offered."""
    return min(max(room // (2 * partitions), int(room >= partitions)), MAX_CREDIT)
