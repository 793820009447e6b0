"""Batches a leader's commands into log entries, and confirms its linearizable reads."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from msgspec import msgpack

from raftsched.concurrency import reject, resolve
from raftsched.consensus import Replica
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.requests import Answer, Mark, Request
from raftsched.core.tasks.commands import Submit
from raftsched.errors import OutcomeUnknown, Unavailable
from raftsched.limits import KIB
from raftsched.node.cluster.formats import Formats

ENTRY_BYTES = 256 * KIB  # An entry stops growing here, so that applying it is a short step.
ENTRY_COMMANDS = 200
ENTRY_TASKS = 1000
# Commands that come while this many are in flight wait, and so share the next entry.
ENTRIES_IN_FLIGHT = 2


class _Queued(NamedTuple):
    number: int
    encoded: bytes
    tasks: int
    answer: "asyncio.Future[Any]"
    command: Request[Any]


# Given an entry's commands, returns one more to end it with, and the future for that one's answer.
LastCommand = Callable[[list[Request[Any]]], "tuple[Request[Any], asyncio.Future[Any]] | None"]


class Proposals:
    """The commands and reads that are waiting during one term of leadership.

    Commands are proposed in order of arrival, except that one that yields may be overtaken. New
    work yields, so that a flood of it holds up no lease, result or timer. So does a Mark, which is
    then applied after all that came before it.
    """

    def __init__(self, replica: Replica, wake: Callable[[], None], formats: Formats) -> None:
        self._formats = formats
        self._replica = replica
        self._wake = wake
        self._numbers = count()
        self._queued: deque[_Queued] = deque()
        self._yielding: deque[_Queued] = deque()
        self._in_flight: dict[int, list[asyncio.Future[Any]]] = {}  # by log index
        self._reads: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._held: list[_Queued] = []
        self._held_timer: asyncio.TimerHandle | None = None
        self._is_over = False
        self.last_command: LastCommand = lambda _: None
        self.term = replica.term
        self.queued_bytes = 0

    @property
    def is_current(self) -> bool:
        return not self._is_over and self._replica.is_leader and self._replica.term == self.term

    async def commit(
        self, command: Request[Answer], *, tasks: int = 0, yields: bool = False
    ) -> Answer:
        """Answers once the command is durable on a majority and applied here.

        `tasks` is how many it moves, for a command whose size in bytes understates its work.
        """
        queue = self._yielding if yields or isinstance(command, Submit | Mark) else self._queued
        answer = self._add(queue, command, tasks)
        self._release_held()
        self._wake()
        return await answer

    async def commit_with_next(self, command: Request[Answer], tasks: int, wait_s: float) -> Answer:
        """Like `commit`, but waits up to `wait_s` to share an entry. A read ends the wait too."""
        answer = self._add(self._held, command, tasks)
        if self._held_timer is None:
            self._held_timer = asyncio.get_running_loop().call_later(wait_s, self._release_held)
        return await answer

    def _add(
        self, queue: deque[_Queued] | list[_Queued], command: Request[Answer], tasks: int
    ) -> "asyncio.Future[Answer]":
        self.require_current()
        self._formats.require(command)
        encoded = msgpack.encode(command)
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        queue.append(_Queued(next(self._numbers), encoded, tasks, answer, command))
        self.queued_bytes += len(encoded)
        return answer

    def _release_held(self) -> None:
        if self._held_timer is not None:
            self._held_timer.cancel()
            self._queued.extendleft(reversed(self._held))
            self._held, self._held_timer = [], None
            self._wake()

    async def confirm(self, *, releases_held: bool = True) -> None:
        """Returns once the state holds every write that was acknowledged before the call."""
        self.require_current()
        confirmed = asyncio.get_running_loop().create_future()
        self._reads.append((self._replica.begin_read(), confirmed))
        if releases_held:
            self._release_held()
        self._wake()
        await confirmed
        self.require_current()

    def require_current(self) -> None:
        if not self.is_current:
            raise _leader_changed()

    @property
    def can_propose(self) -> bool:
        return (
            bool(self._queued or self._yielding)
            and len(self._in_flight) < ENTRIES_IN_FLIGHT
            and self._replica.accepts_proposals
        )

    def propose(self, now_us: int) -> None:
        taken: list[_Queued] = []
        size = tasks = 0
        # Each queue gets at least one place in the entry, so neither can starve the other.
        for queue in (self._queued, self._yielding):
            while queue and not (self._queued and self._queued[0].number < queue[0].number):
                taken.append(command := queue.popleft())
                size, tasks = size + len(command.encoded), tasks + command.tasks
                if size >= ENTRY_BYTES or tasks >= ENTRY_TASKS or len(taken) >= ENTRY_COMMANDS:
                    break
        self.queued_bytes -= size
        encoded, answers = [each.encoded for each in taken], [each.answer for each in taken]
        if last := self.last_command([each.command for each in taken]):
            encoded.append(msgpack.encode(last[0]))
            answers.append(last[1])
        index = self._replica.propose(encode_batch(now_us, encoded, self._formats.in_use))
        self._in_flight[index] = answers

    def applied(self, index: int, answers: list[object]) -> None:
        for waiter, answer in zip(self._in_flight.pop(index, ()), answers, strict=False):
            resolve(waiter, answer)

    def release_reads(self) -> None:
        while self._reads and self._reads[0][0] <= self._replica.confirmed_read:
            resolve(self._reads.popleft()[1], None)

    def abandon(self) -> None:
        """Fails all that waits. A command in the log may still commit under a new leader."""
        self._is_over = True
        for answers in self._in_flight.values():
            for answer in answers:
                reject(answer, OutcomeUnknown("the leader changed"))
        for command in (*self._held, *self._queued, *self._yielding):
            reject(command.answer, _leader_changed())
        for _, confirmed in self._reads:
            reject(confirmed, _leader_changed())


def _leader_changed() -> Unavailable:
    return Unavailable("the leader changed", "NO_LEADER")
