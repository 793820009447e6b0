"""Admission control: bounds the calls under way, so that overload gives a quick refusal.

Each kind of call has its own budget, so a flood of one kind leaves room for the others. A call is
refused before its items are read, because reading them is most of what it costs a gateway.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.descriptor import MethodDescriptor

from raftsched import limits
from raftsched.concurrency import Tasks
from raftsched.errors import ResourceExhausted
from raftsched.gateway.overload.grpc_backlog import GrpcBacklog

Serve = Callable[..., Awaitable[Any]]
Probe = Callable[[str], Awaitable[None]]  # See `PortProbe.probe`.

# Calls that create work. They share one budget, and large ones slow down when gRPC has a backlog.
NEW_WORK = frozenset(
    {
        "SubmitTask",
        "SubmitTasks",
        "PutSchedule",
        "PutSchedules",
        "TriggerSchedule",
        "BackfillSchedule",
        "PutWorkflows",
        "StartWorkflowRun",
        "SignalTask",
    }
)
_CALL_ITEMS = 10  # What a call costs by itself, as a number of items.
# The weight from which a call counts as large.
_BULK_ITEMS = 30


class Bounded(NamedTuple):
    serve: Serve
    # Raises if `serve` would refuse any request of this many bytes, which then need not be parsed.
    require_room: Callable[[int], None]


class Admission:
    def __init__(self, tasks: Tasks, probe: Probe) -> None:
        self._tasks = tasks
        self._probe = probe
        self._under_way: Counter[str] = Counter()  # by kind

    def bounded(self, method: MethodDescriptor, serve: Serve) -> Bounded:
        kind, budget, weigh = _budget_of(method)
        path = f"/{method.containing_service.full_name}/{method.name}"
        arrivals = GrpcBacklog(self._tasks, partial(self._probe, path))
        under_way, is_new_work = self._under_way, method.name in NEW_WORK

        def require_room(weight: int) -> None:
            # The budget leaves out this call, or small calls could keep a large one out for ever.
            if under_way[kind] >= budget() or (weight >= _BULK_ITEMS and arrivals.is_line_full):
                arrivals.note(refused=True)
                raise ResourceExhausted(
                    f"the node has too many {kind} under way",
                    retry_after_us=limits.OVERLOAD_RETRY_US,
                )

        async def serve_or_refuse(request: Any, *rest: Any) -> Any:
            require_room(weight := weigh(request))
            arrivals.note()
            under_way[kind] += weight
            try:
                if weight >= _BULK_ITEMS and is_new_work:
                    await arrivals.make_way(weight)
                return await serve(request, *rest)
            finally:
                under_way[kind] -= weight

        return Bounded(serve_or_refuse, lambda size: require_room(_CALL_ITEMS + size // limits.KIB))


def _budget_of(method: MethodDescriptor) -> tuple[str, Callable[[], int], Callable[[Any], int]]:
    """Returns a method's kind, that kind's budget, and a function that weighs a request."""
    fields = method.input_type.fields_by_name
    if method.name not in NEW_WORK and (method.client_streaming or "wait" in fields):
        return f"{method.name} calls", lambda: limits.MAX_WAITING_CALLS, lambda _: 1
    lists = [
        name
        for name in ("tasks", "definitions", "ids", "reports", "leases", "writes")
        if name in fields
    ]
    is_paged = "page_size" in fields

    def weigh(request: Any) -> int:
        items = 0
        for name in lists:
            items += len(getattr(request, name))
        if is_paged:
            items += min(max(request.page_size, limits.DEFAULT_PAGE_SIZE), limits.MAX_PAGE_SIZE)
        return _CALL_ITEMS + items + int(request.ByteSize()) // limits.KIB

    if method.name in NEW_WORK:
        return "submissions", lambda: limits.MAX_SUBMITTING_ITEMS, weigh
    return f"{method.containing_service.name} calls", lambda: limits.MAX_SERVING_ITEMS, weigh
