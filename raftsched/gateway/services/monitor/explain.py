"""Works out why a task is not running, for ExplainTask and `raftctl task describe`."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from raftsched import ids
from raftsched.core.api import (
    MAX_BLOCKERS_LISTED,
    KeyFront,
    LimitHolders,
    Limits,
    ModeKind,
    Outcome,
    Priority,
    Rate,
    ReadBlockers,
    ReadHolders,
    ReadKeyFront,
    State,
    TaskSnapshot,
    decode_spec,
    is_subject_to_order,
)
from raftsched.gateway.call import Call
from raftsched.gateway.routing.whole import ask_all
from raftsched.gateway.services.journal.explaining import describe_waits
from raftsched.limits import SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.monitoring.live_attempts import LiveAttempt
from raftsched.node.node import Node
from raftsched.v1 import monitor_service_pb2 as pb
from raftsched.v1.worker_service_pb2 import ConnectedWorker

ListWorkers = Callable[[str, Call], Awaitable[list[ConnectedWorker]]]

_TO_FREE_A_KEY = "replay, purge or replace it"


class Reason(NamedTuple):
    kind: pb.WaitReason.ValueType = pb.WAIT_REASON_UNSPECIFIED
    message: str = ""
    blockers: Sequence[str] = ()


class _Limit(NamedTuple):
    whose: str
    scope: tuple[str, str]
    key: str
    limits: Limits


class Explainer:
    def __init__(
        self, node: Node, list_workers: ListWorkers, snapshot: TaskSnapshot, call: Call
    ) -> None:
        self._node = node
        self._list_workers = list_workers
        self._policy = DispatchPolicy(node.settings)
        self._snapshot = snapshot
        self._record = snapshot.record
        self._spec = decode_spec(snapshot.record.spec)
        self._call = call

    async def reason(self, live: LiveAttempt | None) -> Reason:
        """The first cause that applies. `live` is the latest update from the task's handler."""
        links = self._record.links
        if self._record.stopping or (live and live.stopping):
            return self._still_running(live)
        match self._snapshot.state:
            case State.WAITING | State.SCHEDULED if self._record.is_suspended:
                waits = await describe_waits(self._node, self._snapshot, self._call, _format_time)
                return Reason(pb.WAIT_REASON_SUSPENDED, *waits)
            case State.WAITING if links and links.join and links.join.is_held:
                message = "it waits for its run to settle, and for any cancelled handler to stop"
                return Reason(pb.WAIT_REASON_DEPENDENCY, message)
            case State.WAITING if links and links.join:
                return await self._dependencies(links.join.endings.unfinished)
            case State.WAITING:
                return Reason(
                    pb.WAIT_REASON_EARLIER_RUN, "an earlier run of its schedule has not ended"
                )
            case State.SCHEDULED | State.RETRYING:
                return self._time()
            case State.QUEUED:
                return await self._key_order() or await self._queued()
            case State.FAILED if self._is_ordered():
                return await self._holding()
            case State.RUNNING if links and links.family:
                endings = links.family.endings
                return Reason(
                    pb.WAIT_REASON_CHILDREN,
                    f"{endings.unfinished} of its {endings.size} children have not ended",
                )
            case State.RUNNING if live and live.awaited_id:
                # That task may be in a queue that the caller's token does not reach.
                named = [] if self._call.access.queues else [live.awaited_id]
                message = f"its handler waits for {f'task {named[0]}' if named else 'a task'}"
                if live.holdup:
                    message = f"{message}, and {live.holdup}"
                kind = pb.WAIT_REASON_DEADLOCK if live.holdup else pb.WAIT_REASON_DEPENDENCY
                return Reason(kind, message, named)
            case State.RUNNING if live and live.holdup and await self._is_run_in_batches():
                return Reason(pb.WAIT_REASON_BATCH, live.holdup)
            case State.CANCELLED if self._record.stopping_below:
                message = f"{self._record.stopping_below} of its handlers may still be running"
                return Reason(pb.WAIT_REASON_STILL_RUNNING, message)
            case State.PAUSED:
                return Reason(pb.WAIT_REASON_PAUSED, "it is paused")
        return Reason()

    def _still_running(self, live: LiveAttempt | None) -> Reason:
        attempt = self._record.attempts[-1]
        message = (
            f"its handler has been told to stop, and worker {attempt.worker} has yet to say that"
            " it has. Until then its limits stay held, and no other attempt starts"
        )
        return Reason(
            pb.WAIT_REASON_STILL_RUNNING, live.holdup if live and live.holdup else message
        )

    async def _dependencies(self, unfinished: int) -> Reason:
        router, tenant, task_id = self._node.router, self._spec.tenant, self._snapshot.id
        partition = router.partition_of(tenant, task_id)
        blockers = await router.ask(partition, ReadBlockers(tenant, task_id), self._call.deadline())
        message = (
            f"{unfinished} of its dependencies {'has' if unfinished == 1 else 'have'} not ended"
        )
        return Reason(pb.WAIT_REASON_DEPENDENCY, _with_ids(message, blockers, unfinished), blockers)

    def _time(self) -> Reason:
        record, now_us = self._record, self._node.env.clock.wall_us()
        left = timedelta(seconds=max(round((record.due_us - now_us) / SECOND_US), 0))
        due = f"{_format_time(record.due_us)}, in {left}"
        if record.mismatch_until_us and record.attempts[-1].outcome is Outcome.RELEASED:
            cause = record.error.partition("\n")[0]
            return Reason(
                pb.WAIT_REASON_NO_WORKER,
                f"its payload does not fit the handler of worker {record.attempts[-1].worker}"
                f" ({cause}). It waits until {_format_time(record.mismatch_until_us)} for a worker"
                f" that can run it, spending no attempt, and is next offered at {due}",
            )
        if record.attempts and record.attempts[-1].outcome is Outcome.SNOOZED:
            return Reason(pb.WAIT_REASON_NOT_DUE, f"its handler snoozed it until {due}")
        if self._snapshot.state is State.RETRYING:
            return Reason(
                pb.WAIT_REASON_BACKOFF,
                f"attempt {record.attempt} failed, and it backs off until {due}",
            )
        if record.due_us == record.first_due_us and now_us >= record.due_us - record.jitter_us:
            return Reason(
                pb.WAIT_REASON_JITTER, f"its time has come, and jitter puts it off until {due}"
            )
        return Reason(pb.WAIT_REASON_NOT_DUE, f"it is not due until {due}")

    def _is_ordered(self) -> bool:
        return self._policy.is_ordered(self._spec) and is_subject_to_order(self._record, self._spec)

    async def _front(self) -> KeyFront:
        router, spec, task_id = self._node.router, self._spec, self._snapshot.id
        partition = router.partition_of(spec.tenant, task_id)
        query = ReadKeyFront(spec.tenant, spec.queue, task_id)
        return await router.ask(partition, query, self._call.deadline())

    async def _key_order(self) -> Reason | None:
        """What keeps a due task from being the next of its key to start, if anything does."""
        if not self._is_ordered():
            return None
        front, key = await self._front(), ids.root_of(self._snapshot.id)
        if not front.is_sorted:
            message = f"queue {self._spec.queue} has become ordered, and its tasks are being sorted"
            return Reason(pb.WAIT_REASON_ITS_TURN, message)
        if front.head_state is State.FAILED:
            message = f"key {key} is held by the dead letter {front.head}: {_TO_FREE_A_KEY}"
            return Reason(pb.WAIT_REASON_KEY_HELD, message, [front.head])
        if front.head_state is not None and front.head != self._snapshot.id:
            state = front.head_state.name
            if front.head_state in (State.SCHEDULED, State.RETRYING):
                state += f" until {_format_time(front.head_due_us)}"
            message = f"it is behind {front.head}, the first of the {front.size} tasks of key {key}"
            return Reason(pb.WAIT_REASON_EARLIER_TASK, f"{message}, which is {state}", [front.head])
        if running := front.out_of_turn:
            message = f"it is next for key {key}, once these have stopped: {', '.join(running)}"
            return Reason(pb.WAIT_REASON_EARLIER_TASK, message, running)
        return None

    async def _holding(self) -> Reason:
        if (front := await self._front()).head != self._snapshot.id:
            return Reason()
        key, behind = ids.root_of(front.head), front.size - 1
        message = f"it holds key {key}, with {behind} task{'s' * (behind != 1)} behind it"
        return Reason(pb.WAIT_REASON_KEY_HELD, f"{message}: {_TO_FREE_A_KEY}", [front.head])

    async def _queued(self) -> Reason:
        """Why a task that is due has not started: a pause, a limit, or a lack of workers."""
        spec = self._spec
        if spec.mode is not None and spec.mode.kind in (ModeKind.SHARDED, ModeKind.RUN):
            return Reason(pb.WAIT_REASON_ITS_TURN, "it is about to make its children")
        if self._policy.queue(spec.tenant, spec.queue).paused:
            return Reason(pb.WAIT_REASON_QUEUE_PAUSED, f"queue {spec.queue} is paused")
        limits = self._limits()
        for limit in (limit for limit in limits if limit.limits.max_running):
            if (holders := await self._holders(limit)).count >= (most := limit.limits.max_running):
                message = _with_ids(
                    f"{limit.whose} is at its max_running of {most}", holders.ids, holders.count
                )
                return Reason(pb.WAIT_REASON_RUNNING_LIMIT, message, holders.ids)
        workers = [
            each for each in await self._list_workers(spec.tenant, self._call) if self._is_for(each)
        ]
        if not workers:
            return Reason(
                pb.WAIT_REASON_NO_WORKER, f"no worker serves type {spec.type} on queue {spec.queue}"
            )
        if all(_slots_taken(each) >= self._slots_of(each) for each in workers):
            slots = sum(map(self._slots_of, workers))
            if all(each.resources.deadlocked for each in workers):
                return Reason(
                    pb.WAIT_REASON_DEADLOCK,
                    f"its workers are deadlocked: the handlers in all {slots} of their slots wait"
                    " for tasks that need one of those slots",
                )
            return Reason(
                pb.WAIT_REASON_WORKERS_BUSY,
                f"its workers are busy: {len(workers)} connected, with {slots} slots in all",
            )
        rates = [(limit.whose, rate) for limit in limits if (rate := limit.limits.rate)]
        if rates:
            whose, rate = min(rates, key=lambda pair: pair[1].per_s)
            return Reason(pb.WAIT_REASON_RATE_LIMIT, f"{whose} has a rate of {_format_rate(rate)}")
        return Reason(pb.WAIT_REASON_ITS_TURN, "a worker is free, and it is about to start")

    def _limits(self) -> list[_Limit]:
        spec, root = self._spec, ids.root_of(self._snapshot.id)
        scopes = {
            f"queue {spec.queue}": (spec.queue, ""),
            f"type {spec.type}": ("", spec.type),
            f"tenant {spec.tenant}": ("", ""),
        }
        limits = [
            _Limit(whose, s, "", self._policy.limits_on(spec.tenant, s))
            for whose, s in scopes.items()
        ]
        if spec.keyed and spec.mode is None:
            by_key = self._policy.queue(spec.tenant, spec.queue).key_limits
            limits.insert(0, _Limit(f"key {root}", (spec.queue, ""), root, by_key))
        return limits

    async def _holders(self, limit: _Limit) -> LimitHolders:
        query = ReadHolders(self._spec.tenant, limit.scope, limit.key, self._call.access.queues)
        parts = await ask_all(self._node, query, self._call.deadline())
        named = sorted(task_id for part in parts for task_id in part.ids)
        return LimitHolders(sum(part.count for part in parts), named[:MAX_BLOCKERS_LISTED])

    async def _is_run_in_batches(self) -> bool:
        workers = await self._list_workers(self._spec.tenant, self._call)
        return any(each.type == self._spec.type for w in workers for each in w.capacity.batch_types)

    def _is_for(self, connected: ConnectedWorker) -> bool:
        worker, spec = connected.worker, self._spec
        if spec.mode is not None and spec.mode.kind is ModeKind.COPY:
            return spec.mode.session.endswith(f" {worker.session_id}")
        return spec.queue in worker.queues and (not worker.types or spec.type in worker.types)

    def _slots_of(self, connected: ConnectedWorker) -> int:
        reserved = 0 if self._spec.priority is Priority.CRITICAL else connected.capacity.reserved
        return connected.capacity.slots - reserved


def _slots_taken(connected: ConnectedWorker) -> int:
    return connected.slots_taken if connected.HasField("slots_taken") else connected.leased


def _with_ids(message: str, some: Sequence[str], count: int) -> str:
    more = f" and {count - len(some)} more" if count > len(some) else ""
    return f"{message}: {', '.join(some)}{more}" if some else message


def _format_time(time_us: int) -> str:
    return f"{datetime.fromtimestamp(time_us // SECOND_US, UTC):%FT%T}Z"


def _format_rate(rate: Rate) -> str:
    return f"{rate.count} in {rate.period_us / SECOND_US:g} s"
