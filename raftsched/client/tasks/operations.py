"""Client calls that submit, read and change tasks, dead letters included."""

import builtins
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial, update_wrapper
from itertools import islice
from typing import Any, TypeVar, Unpack

from raftsched import limits, tracing
from raftsched.client.enums import Sort, State, member_of, wire_name
from raftsched.client.tasks import submit_many, waiting
from raftsched.client.tasks.batch import Batch, submitter
from raftsched.client.tasks.coalescer import Coalescer
from raftsched.client.tasks.encoded_repeats import with_stored_payload
from raftsched.client.tasks.filters import Filters, is_newer_than_first_release, list_request
from raftsched.client.tasks.journals import entry_name
from raftsched.client.tasks.new_task import NewTask, SubmitHook, prepared, stamp_trace
from raftsched.client.tasks.options import Id, SubmitOptions, id_of, id_texts
from raftsched.client.tasks.records import STATES, ListedTask, StoredTask, Task
from raftsched.client.tasks.task_type import NO_TASK_TYPES, TaskType, TaskTypes
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.failover import Tries
from raftsched.client.transport.items import ItemizedCall, Refusal, raise_for_refusals
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps, collect
from raftsched.client.values.times import Seconds, seconds_of, set_duration, set_instant
from raftsched.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    RaftschedError,
    Unavailable,
)
from raftsched.ids import new_id
from raftsched.v1 import dead_letter_service_pb2 as dead_letter_api
from raftsched.v1 import task_pb2
from raftsched.v1 import task_service_pb2 as task_api

T = TypeVar("T")

_TASKS = "/raftsched.v1.TaskService/"
_DEAD_LETTERS = "/raftsched.v1.DeadLetterService/"
IDS_PER_READ = 5000
IDS_PER_WRITE = 1000


class TaskOperations:
    def __init__(self, nodes: DecodingNodes, tenant: str) -> None:
        self._nodes = nodes
        self._tenant = tenant
        self._coalescers: dict[int, Coalescer] = {}
        # An app's client knows its handlers, so submitting by type name still applies the options
        # of that handler's decorator.
        self.task_types: TaskTypes = NO_TASK_TYPES
        self.submit_hooks: Sequence[SubmitHook] = ()

    def submit(
        self, type: str | TaskType, payload: object = None, **options: Unpack[SubmitOptions]
    ) -> Steps[Task]:
        """Submit one task, and return it once the cluster has stored it durably.

        `type` is a task type's name or a task function, and `payload` holds the handler's arguments
        by name. Repeating a submission with the same `id` and content makes no second task.
        Concurrent submissions are sent together.
        """
        return self._submit(self._coalescer().submit, NewTask(type, payload, **options))

    def submit_blocking(
        self, type: str | TaskType, payload: object = None, **options: Unpack[SubmitOptions]
    ) -> Steps[Task]:
        return self._submit(self._coalescer().submit_blocking, NewTask(type, payload, **options))

    update_wrapper(submit_blocking, submit)  # Users know it as `Client.submit`.

    def submit_many(self, tasks: Iterable[NewTask]) -> Steps[builtins.list[Task]]:
        """Submit the tasks in batches, and return them in the same order.

        Raises BatchError, which lists the accepted and the refused, if any is refused.
        """
        outcomes: list[Any] = yield from collect(self.submit_each(tasks))
        raise_for_refusals(outcomes)
        return outcomes

    def submit_each(self, tasks: Iterable[NewTask]) -> Pages[Task | Refusal]:
        """Like `submit_many`, in constant memory: yield a `Task` or a `Refusal` for each item.

        Tasks are submitted only as the result is iterated.
        """
        if self._nodes.codec is not None:
            return self._submit_each_encoded(tasks)
        prepare = self._prepared if self.submit_hooks or tracing.is_on() else None
        return submit_many.submit_each(self._nodes, self._new_batch, tasks, prepare)

    def prepare(self, task: NewTask) -> task_api.SubmitTaskRequest:
        """Check a task, and return what `submit` would send, for an outbox to store."""
        batch = self._new_batch()
        batch.add(self._prepared(task))
        return task_api.SubmitTaskRequest(tenant=self._tenant, task=batch.request.tasks[0])

    def submit_prepared(self, request: task_api.SubmitTasksRequest) -> Steps[ItemizedCall]:
        """Send tasks from `prepare`, and return the finished call with each one's answer."""
        call = ItemizedCall(_TASKS + "SubmitTasks", request, "tasks")
        yield from call.send(Tries(self._nodes))
        return call

    def get(self, id: Id, *, stale: bool = False) -> Steps[Task]:
        """Return a task, or raise NotFound. A `stale` read needs no quorum, but may be behind."""
        request = task_api.GetTaskRequest(tenant=self._tenant, id=id_of(id), stale=stale)
        tries = Tries(self._nodes).prefer_leader(self._tenant, request.id)
        return StoredTask((yield from self._nodes.read(_TASKS + "GetTask", request, tries)).task)

    def get_many(self, ids: Iterable[Id], *, stale: bool = False) -> Steps[dict[str, Task]]:
        """Return the tasks with these ids, keyed by id. Unknown ids are left out."""
        return self._get_many(ids, StoredTask, stale=stale)

    def states(self, ids: Iterable[Id], *, stale: bool = False) -> Steps[dict[str, State]]:
        """Like `get_many`, but return only the states, which is several times faster."""
        return self._get_many(ids, lambda task: STATES[task.state], stale=stale, state_only=True)

    def list(
        self,
        *,
        state: State | str | None = None,
        sort: Sort | str | None = None,
        with_payloads: bool = False,
        stale: bool = False,
        page_size: int = limits.MAX_PAGE_SIZE,
        **filters: Unpack[Filters],
    ) -> Pages[Task]:
        """Iterate over the matching tasks, fetching pages as needed.

        `sort` is "id", "newest" or "oldest". The default is "newest" with a filter on when tasks
        were made or finished, or with `error_group`, and otherwise "id".
        """
        request = list_request(state, filters)
        request.tenant, request.page_size = self._tenant, page_size
        request.with_payloads, request.stale = with_payloads, stale
        if sort is not None:
            request.sort = task_api.Sort.Value(wire_name(member_of(Sort, sort, "sort")))
        kind = StoredTask if with_payloads else ListedTask

        def tasks_of(page: task_api.ListTasksResponse) -> Iterable[Task]:
            if not page.sort and is_newer_than_first_release(request):
                message = "this node's release does not know these filters; upgrade it"
                raise FailedPrecondition(message, "UPGRADE_PENDING")
            return map(kind, page.tasks)

        return pages(self._nodes, _TASKS + "ListTasks", request, tasks_of)

    def wait(self, id: Id, timeout: Seconds | None = None) -> Steps[Task]:
        """Wait until the task has finished, in any state, and return it.

        Raises TimeoutError if `timeout` passes first.
        """
        request = task_api.WaitTaskRequest(tenant=self._tenant, id=id_of(id))
        timeout_s = None if timeout is None else seconds_of(timeout, "timeout")
        return waiting.wait(self._nodes, request, timeout_s)

    def cancel(
        self, id: Id, *, expected_version: int | None = None, force: bool = False
    ) -> Steps[Task]:
        """Cancel a task. A running handler is told to stop, and its result is discarded.

        A durable function first runs its compensating steps, unless `force` ends it at once.
        """
        request = task_api.CancelTaskRequest(force=force)
        return self._change("CancelTask", request, id, expected_version)

    def pause(self, id: Id, *, expected_version: int | None = None) -> Steps[Task]:
        """Keep a task from starting until `resume` is called. It must not be running."""
        return self._change("PauseTask", task_api.PauseTaskRequest(), id, expected_version)

    def resume(self, id: Id, *, expected_version: int | None = None) -> Steps[Task]:
        """Let a paused task run."""
        return self._change("ResumeTask", task_api.ResumeTaskRequest(), id, expected_version)

    def retry(
        self,
        id: Id,
        *,
        expected_version: int | None = None,
        force: bool = False,
        from_step: str | None = None,
    ) -> Steps[Task]:
        """Run a finished task again with fresh attempts, or end a retrying task's backoff now.

        A parent continues from its failed children. If a compensation has already run, that needs
        `force`. With `from_step`, the label of an entry in its journal, a durable function does
        that and all later ones again.
        """
        request = task_api.RetryTaskRequest(force=force)
        if from_step is not None:
            request.from_step = entry_name(from_step, "from_step")
        return self._change("RetryTask", request, id, expected_version)

    def reschedule(
        self,
        id: Id,
        *,
        at: datetime | None = None,
        delay: Seconds | None = None,
        expected_version: int | None = None,
    ) -> Steps[Task]:
        """Change when a task is due, to `at` or to `delay` from now. It must not be running."""
        request = task_api.RescheduleTaskRequest()
        if at is not None and delay is None:
            set_instant(request.scheduled_time, at, "at")
        elif delay is not None and at is None:
            set_duration(request.delay, delay, "delay")
        else:
            raise InvalidArgument("give exactly one of at and delay")
        return self._change("RescheduleTask", request, id, expected_version)

    def dead_letters(
        self,
        *,
        sort: Sort | str | None = None,
        with_payloads: bool = False,
        **filters: Unpack[Filters],
    ) -> Pages[Task]:
        """Iterate over the tasks in the dead-letter queue."""
        return self.list(state=State.FAILED, sort=sort, with_payloads=with_payloads, **filters)

    def replay_dead_letters(
        self, ids: Iterable[Id], *, force: bool = False
    ) -> Steps[builtins.list[str]]:
        """Run dead letters again, and return their ids. A BatchError lists any refused ones."""
        kind = partial(dead_letter_api.ReplayDeadLettersRequest, force=force)
        return self._change_dead_letters("ReplayDeadLetters", kind, ids)

    def purge_dead_letters(self, ids: Iterable[Id]) -> Steps[builtins.list[str]]:
        """Delete dead letters, and return their ids. A BatchError lists any refused ones."""
        return self._change_dead_letters(
            "PurgeDeadLetters", dead_letter_api.PurgeDeadLettersRequest, ids
        )

    def _prepared(self, task: NewTask, known: TaskTypes | None = None) -> NewTask:
        hooks = [stamp_trace, *self.submit_hooks] if tracing.is_on() else self.submit_hooks
        return prepared(task, self.task_types if known is None else known, hooks, self._nodes.codec)

    def _submit(self, send: Callable[[NewTask], Steps[Task]], task: NewTask) -> Steps[Task]:
        # Hooks run before the coalescer takes its lock, since they may be slow or submit too.
        if task.singleton:
            send = partial(self._send_singleton, send)
        if self._nodes.codec is not None:
            return self._send_encoded(send, self._prepared(task))
        return send(self._prepared(task) if self.submit_hooks or tracing.is_on() else task)

    def _send_singleton(self, send: Callable[[NewTask], Steps[Task]], task: NewTask) -> Steps[Task]:
        """A singleton may join a task of other content, which the answer does not include."""
        submitted = yield from send(task)
        if not submitted.created:
            with suppress(RaftschedError):  # The submission stands, even if this read fails.
                return (yield from self.get(submitted.id))
        return submitted

    def _send_encoded(self, send: Callable[[NewTask], Steps[Task]], task: NewTask) -> Steps[Task]:
        try:
            return (yield from send(task))
        except AlreadyExists:
            if (
                repeat := (yield from with_stored_payload(self._nodes, self._tenant, task))
            ) is None:
                raise
        return (yield from send(repeat))

    def _submit_each_encoded(self, tasks: Iterable[NewTask]) -> Pages[Task | Refusal]:
        """Like `_send_encoded`, for many tasks. Only those in flight are kept."""
        sent: deque[NewTask] = deque()

        def prepare(task: NewTask) -> NewTask:
            sent.append(task)  # Every item gets an outcome, also one that cannot be prepared.
            sent[-1] = self._prepared(task)
            return sent[-1]

        def with_repeats(page: Steps[Iterable[Task | Refusal]]) -> Steps[Iterable[Task | Refusal]]:
            outcomes = []
            for outcome in (yield from page):
                task = sent.popleft()
                if isinstance(outcome, Refusal) and isinstance(outcome.error, AlreadyExists):
                    index, task_id = outcome.index, outcome.id
                    try:
                        if same := (
                            yield from with_stored_payload(self._nodes, self._tenant, task)
                        ):
                            outcome = yield from self._coalescer().submit(same)
                    except RaftschedError as error:
                        outcome = Refusal(index, task_id, error)
                outcomes.append(outcome)
            return outcomes

        return map(
            with_repeats, submit_many.submit_each(self._nodes, self._new_batch, tasks, prepare)
        )

    def _coalescer(self) -> Coalescer:
        # Each process has its own, so that a forked child inherits neither a held lock nor a call
        # that will never be answered.
        pid = os.getpid()
        if pid not in self._coalescers:
            self._coalescers.setdefault(pid, Coalescer(self._nodes, self._new_batch))
        return self._coalescers[pid]

    def _new_batch(self) -> Batch:
        return Batch(self._tenant, submitter(), self.task_types, self._nodes.codec)

    def _get_many(
        self, ids: Iterable[Id], convert: Callable[[task_pb2.Task], T], **flags: Any
    ) -> Steps[dict[str, T]]:
        found: dict[str, T] = {}
        for wanted in _chunks(ids, IDS_PER_READ):
            while wanted:
                request = task_api.GetTasksRequest(tenant=self._tenant, ids=wanted, **flags)
                response = yield from self._nodes.read(_TASKS + "GetTasks", request)
                found.update({task.id: convert(task) for task in response.tasks})
                wanted = response.remaining_ids
        return found

    def _change(self, name: str, request: Any, id: Id, version: int | None) -> Steps[Task]:
        request.tenant, request.id = self._tenant, id_of(id)
        request.request_id, request.expected_version = new_id(), version or 0
        tries = Tries(self._nodes).prefer_leader(self._tenant, request.id)
        return StoredTask((yield from self._nodes.write(_TASKS + name, request, tries)).task)

    def _change_dead_letters(
        self, name: str, kind: Any, ids: Iterable[Id]
    ) -> Steps[builtins.list[str]]:
        outcomes: list[Any] = []
        for chunk in _chunks(ids, IDS_PER_WRITE):
            request = kind(tenant=self._tenant, ids=chunk, request_id=new_id())
            call = ItemizedCall(_DEAD_LETTERS + name, request, "ids")
            yield from call.send(Tries(self._nodes))
            for index, id in enumerate(chunk):
                error = call.errors.get(index)
                outcomes.append(id if error is None else Refusal(len(outcomes), id, error))
            if any(isinstance(error, Unavailable) for error in call.errors.values()):
                break
        raise_for_refusals(outcomes)
        return outcomes


def _chunks(ids: Iterable[Id], size: int) -> Iterator[list[str]]:
    if isinstance(ids, Id | bytes):
        raise InvalidArgument("ids must be a list of ids, not one string or number")
    remaining = iter(ids)
    while chunk := list(islice(remaining, size)):
        yield id_texts(chunk, "ids")
