"""`Session`, through which a workload calls the cluster and records each call in the history."""

import copy
import itertools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from random import Random
from typing import TypeVar

from jepsen.history import Answer, Call, Seen, Verb
from jepsen.recorder import Recorder, now_us
from jepsen.rig.cluster import Node, client_of
from raftsched import ids
from raftsched.client.clients import Client
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.channels import Credentials
from raftsched.errors import InvalidArgument, RaftschedError
from raftsched.limits import SECOND_US

T = TypeVar("T")

ROOTS = 16  # Ids share this many roots, because fencing tokens are ordered only within a root.
_EPOCH = datetime.fromtimestamp(0, UTC)


def due_in_us(delay_s: float) -> int:
    return now_us() + round(delay_s * SECOND_US)


class Session:
    """One thread's clients. Half of its calls fail over, and half stay with a single node."""

    def __init__(
        self, name: str, nodes: Sequence[Node], recorder: Recorder, random: Random
    ) -> None:
        self.recorder = recorder
        self.random = random
        self.endpoints = [node.address for node in nodes]
        self.tasks: set[str] = set()
        self._name = name
        self._numbers = itertools.count()
        self._roaming = client_of(random.sample(nodes, len(nodes)), timeout_s=3)
        self.credentials = Credentials(self._roaming.settings)
        self._pinned = [client_of([node], timeout_s=0.4) for node in nodes]

    def close(self) -> None:
        for client in (self._roaming, *self._pinned):
            client.close()

    def submit(
        self, task: NewTask, due_us: int, *, amount: int = 0, neglected: bool = False
    ) -> None:
        """Submit a task and record the call. A task with no id is given one."""
        if task.at or task.delay is not None or task.expires or task.replace:
            raise InvalidArgument("a workload's task must not set at, delay, expires or replace")
        task = copy.copy(task)
        task.at = instant(due_us)
        if task.id is None:
            root = "" if task.key else f"root{self.random.randrange(ROOTS)}{ids.SHARED_ROOT}"
            task.id = f"{root}{self._name}-{next(self._numbers)}"
        task_id = ids.keyed_id(task.key, task.id) if task.key else task.id
        self.tasks.add(task_id)
        began_us, answer, stored = self.call(
            lambda client: client.submit(
                task.declared or task.type,
                task.payload,
                id=task.id,
                key=task.key,
                at=task.at,
                **task.options,
            )
        )
        self.recorder.record(
            Call(
                Verb.SUBMIT,
                task_id,
                began_us,
                now_us(),
                answer,
                due_us=due_us,
                created=stored is None or stored.created,
                at_most_once=bool(task.options.get("at_most_once")),
                neglected=neglected,
                amount=amount,
            )
        )

    def get(self, task: str) -> None:
        self._record(Verb.GET, task, lambda client: client.get(task))

    def cancel(self, task: str) -> None:
        self._record(Verb.CANCEL, task, lambda client: client.cancel(task))

    def reschedule(self, task: str, due_us: int) -> None:
        at = instant(due_us)
        self._record(Verb.RESCHEDULE, task, lambda client: client.reschedule(task, at=at), due_us)

    def _record(
        self, verb: Verb, task: str, request: Callable[[Client], Task], due_us: int = 0
    ) -> None:
        began_us, answer, stored = self.call(request)
        seen = None if stored is None else Seen.of(stored)
        self.recorder.record(Call(verb, task, began_us, now_us(), answer, seen, due_us))

    def call(self, request: Callable[[Client], T]) -> tuple[int, Answer, T | None]:
        """Make a call, and return its start time, answer and result for the caller to record."""
        client = self.random.choice([self._roaming, self.random.choice(self._pinned)])
        began_us = now_us()
        try:
            return began_us, Answer.OK, request(client)
        except InvalidArgument:
            raise
        except RaftschedError as error:
            answer = Answer.of(error)
            if answer is Answer.UNKNOWN and not error.retryable:
                self.recorder.incident(f"a call failed with {error.reason}: {error.message}")
            return began_us, answer, None


def instant(time_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time_us)
