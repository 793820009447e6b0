"""Builds and sends one SubmitTasks call, and turns its answers into `Task` objects."""

import copy
import getpass
import os
import socket
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from raftsched import ids, limits
from raftsched.client.enums import State
from raftsched.client.tasks.new_task import NewTask, write
from raftsched.client.tasks.records import STATES, Task, left_out
from raftsched.client.tasks.task_type import NO_TASK_TYPES, TaskTypes
from raftsched.client.transport.decoding import decode_fields
from raftsched.client.transport.failover import Tries
from raftsched.client.transport.items import ItemizedCall
from raftsched.client.transport.steps import Steps
from raftsched.client.values.codecs import Codec
from raftsched.errors import RaftschedError
from raftsched.v1 import task_pb2
from raftsched.v1.task_service_pb2 import SubmitResult, SubmitTasksRequest

MAX_TASKS = 1000
# A batch counts as full at this size, which leaves room for the task that crosses it.
FULL_BYTES = 2 * limits.MIB - 2 * limits.MAX_PAYLOAD_BYTES

_COUNTERS = [f"{ids.SHARED_ROOT}{index:03}" for index in range(MAX_TASKS)]


class Batch(ItemizedCall):
    """The tasks of one SubmitTasks call: `add` them, then `send`.

    The ids that it generates share a root, so those tasks all go to one partition.
    """

    def __init__(
        self,
        tenant: str,
        submitter: str,
        known: TaskTypes = NO_TASK_TYPES,
        codec: Codec | None = None,
    ) -> None:
        self._codec = codec
        self._known = known
        self._root = ids.new_id()
        request = SubmitTasksRequest(tenant=tenant, submitter=submitter, request_id=self._root)
        super().__init__("/raftsched.v1.TaskService/SubmitTasks", request, "tasks")
        self.count = 0
        self.full = False
        self.has_dependencies = False
        self.chosen_ids: set[str] = set()
        self.keys: dict[int, tuple[str, str]] = {}  # by index: a task's queue and its key
        self.ordered_queues: set[str] = set()  # as the cluster's answers have named them
        self._bytes = 0
        self._tasks = request.tasks

    def add(self, task: NewTask) -> int:
        """Add a task and return its index. An invalid task raises and is not added."""
        index = self.count
        message = self._tasks.add()
        try:
            self._bytes += write(task, message, self._root + _COUNTERS[index], self._known)
        except BaseException:
            del self._tasks[index]
            raise
        if task.id is not None:
            self.chosen_ids.add(message.id)
        if task.key is not None:
            self.keys[index] = message.options.queue or limits.DEFAULT_QUEUE, message.key
        if task.depends_on is not None:
            self.has_dependencies = True
            self.chosen_ids.update(message.depends_on)
        self.count = index + 1
        self.full = self.count == MAX_TASKS or self._bytes >= FULL_BYTES
        return index

    def add_from(self, other: "Batch", index: int) -> None:
        """Copy a task that has no dependencies from a batch that will not be sent."""
        self._tasks.append(message := other._tasks[index])
        self.chosen_ids.add(message.id)
        if index in other.keys:
            self.keys[self.count] = other.keys[index]
        self.count += 1

    def withhold(self, errors: dict[int, RaftschedError]) -> None:
        """Refuse the tasks at these indexes, so that `send` leaves them out."""
        self.errors.update(errors)
        self.results = [SubmitResult() for _ in range(self.count)]

    def task(self, index: int) -> Steps[Task]:
        """Wait for one task's answer."""
        yield from self.settled(index)
        if index in self.errors:
            # A copy, since many callers may raise the same error, each with its own traceback.
            error = copy.copy(self.errors[index])
            error.add_note(f"The task's id is {self.request.tasks[index].id}")
            raise error
        return SubmittedTask(self.receipt, index)

    @cached_property
    def receipt(self) -> "Receipt":
        return Receipt(self.request, self.results, self._codec)

    def send(self, tries: Tries) -> Steps[None]:
        if self.has_one_leader:
            tries.prefer_leader(self.request.tenant, self._tasks[0].id)
        return super().send(tries)

    @property
    def has_one_leader(self) -> bool:
        return self.count == 1 or not (self.chosen_ids or self.keys)

    def _ask(self, tries: Tries, request: Any) -> Steps[Any]:
        response = yield from super()._ask(tries, request)
        if self.keys:
            self.ordered_queues.update(response.ordered_queues)
        if self.has_one_leader:
            tries.routes.note_answer(response.forwarded)
        return response


class Receipt:
    """A batch's request and results, which its `SubmittedTask` objects keep alive.

    The request is rarely read again, so it is kept serialized to save memory.
    """

    def __init__(
        self, request: SubmitTasksRequest, results: Sequence[SubmitResult], codec: Codec | None
    ) -> None:
        self._codec = codec
        self._packed_request = request.SerializeToString()
        self.results = results

    @cached_property
    def request(self) -> SubmitTasksRequest:
        request = SubmitTasksRequest.FromString(self._packed_request)
        if self._codec is not None:
            decode_fields(self._codec, request)
        return request


class SubmittedTask(Task):
    """A task as `submit` returns it. Only `get` has the rest, such as attempts and the result."""

    __slots__ = ("_index", "_receipt")

    def __init__(self, receipt: Receipt, index: int) -> None:
        self._receipt = receipt
        self._index = index

    @property
    def id(self) -> str:
        return self._receipt.results[self._index].id

    @property
    def state(self) -> State:
        return STATES[self._receipt.results[self._index].state]

    @property
    def created(self) -> bool:
        return self._receipt.results[self._index].created

    @property
    def raw_payload(self) -> bytes:
        sent = self._receipt.request.tasks[self._index]
        if sent.singleton and not self.created:
            raise left_out("payload", "it joined a task that was already there, so use get")
        return sent.payload

    @property
    def raw_result(self) -> bytes:
        self.raise_unless_succeeded()
        raise left_out("result", "use get or wait")

    @property
    def _message(self) -> task_pb2.Task:
        request, result = self._receipt.request, self._receipt.results[self._index]
        sent = request.tasks[self._index]
        return task_pb2.Task(
            id=result.id,
            state=result.state,
            scheduled_time=result.scheduled_time,
            tenant=request.tenant,
            type=sent.type,
            payload=sent.payload,
            options=sent.options,
            key=sent.key,
            depends_on=sent.depends_on,
            expire_time=sent.expire_time if sent.HasField("expire_time") else None,
        )


@cache
def submitter() -> str:
    """The user and host that are recorded as the submitter of this process's tasks."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user who has no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
