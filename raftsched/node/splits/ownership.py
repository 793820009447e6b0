"""Says which slots a request is about, and refuses those that a split has given away.

A leader's slots are fixed for its term, since a split ends the term. So a request that passes this
check is either served in that term or fails.
"""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from raftsched.core.catalog.cluster_map import Split
from raftsched.core.durable.commands import MakeChildren, SendSignal, WriteJournal
from raftsched.core.durable.queries import ReadAwaitedChildren, ReadJournal
from raftsched.core.finding.overview import ListErrorGroups, ListTenants
from raftsched.core.limits.permits.messages import OpenAccount, ReportUse
from raftsched.core.limits.usage import ListUsage
from raftsched.core.monitoring.logs import ReadLogs
from raftsched.core.monitoring.queries import ReadBlockers
from raftsched.core.ordering.queries import ReadKeyFront
from raftsched.core.schedules.commands import ChangeSchedule, PutSchedules
from raftsched.core.schedules.queries import GetSchedule, ListRuns, ListSchedules
from raftsched.core.splits.rows import slot_of_row
from raftsched.core.tasks import queries
from raftsched.core.tasks.bulk import ChangeMatching
from raftsched.core.tasks.commands import ChangeTasks, Complete, Submit
from raftsched.core.workflows.commands import DeleteWorkflow, Deliver, PutWorkflows
from raftsched.core.workflows.queries import GetGraph, GetWorkflow, ListWorkflows
from raftsched.core.workflows.records import recipient_of
from raftsched.errors import Unavailable
from raftsched.ids import slot_of, slots_of
from raftsched.node.leader.leasing.messages import Attach, CompleteSoon
from raftsched.node.leader.limits.quota_messages import Admit
from raftsched.node.messages import AsOfSplit, ReadStale, Wait
from raftsched.node.recovery.messages import OpenSnapshot

WRONG_PARTITION = "WRONG_PARTITION"


class Batch(NamedTuple):
    field: str  # the request's list of items
    id_of: Callable[[Any], str] = str


# Requests with a list of items, which can be divided among partitions.
BATCHES: dict[type, Batch] = {
    Submit: Batch("tasks", attrgetter("id")),
    Complete: Batch("reports", attrgetter("id")),
    ChangeTasks: Batch("ids"),
    queries.GetSnapshots: Batch("ids"),
    queries.GetStates: Batch("ids"),
    queries.CheckLeases: Batch("leases", itemgetter(0)),
    PutSchedules: Batch("schedules", attrgetter("name")),
    PutWorkflows: Batch("workflows", attrgetter("name")),
    Deliver: Batch("messages"),
    WriteJournal: Batch("writes", attrgetter("id")),
    MakeChildren: Batch("children", attrgetter("start.task.id")),
}
# Requests about one id or name. The empty one is a tenant's home.
SINGLES: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys([Wait, ReadLogs, ReadKeyFront, ReadBlockers], attrgetter("id")),
    **dict.fromkeys([GetSchedule, ListRuns, ChangeSchedule], attrgetter("name")),
    **dict.fromkeys([GetWorkflow, DeleteWorkflow], attrgetter("name")),
    **dict.fromkeys([ReadJournal, ReadAwaitedChildren, SendSignal], attrgetter("id")),
    GetGraph: attrgetter("run_id"),
    **dict.fromkeys([Admit, OpenAccount, ReportUse], lambda _: ""),
}
# Requests about all of a partition's slots, whose callers must miss none. See `AsOfSplit`.
WHOLES = frozenset(
    {
        queries.SearchTasks,
        queries.CountQueues,
        ListUsage,
        ListErrorGroups,
        ListTenants,
        ListSchedules,
        ListWorkflows,
        ChangeMatching,
        OpenSnapshot,
    }
)


def slots_in(request: Any) -> list[int]:
    """The slot of each thing that the request names."""
    if isinstance(request, Deliver):
        return [slot_of_row(recipient_of(each)) or 0 for each in request.messages]
    if isinstance(request, CompleteSoon):
        return slots_in(request.command)
    if isinstance(request, Attach):
        return [slot_of(*name) for name in request.held.values()]
    if batch := BATCHES.get(type(request)):
        return slots_of(request.tenant, map(batch.id_of, getattr(request, batch.field)))
    if id_of := SINGLES.get(type(request)):
        return [slot_of(request.tenant, id_of(request))]
    return []


def require_own(group: int, last_split: Split | None, request: object) -> None:
    """Refuses a request that was addressed by another map than this replica's state has."""
    claimed = request.last_child if isinstance(request, AsOfSplit | ReadStale) else 0
    asked = request.query if isinstance(request, ReadStale) else request
    if isinstance(asked, AsOfSplit) or type(asked) in WHOLES:
        is_own = claimed == (last_split.child if last_split else 0)
    else:
        is_own = last_split is None or all(
            last_split.first_slot <= slot < last_split.middle_slot for slot in slots_in(asked)
        )
    if not is_own:
        raise Unavailable(f"partition {group} has just been split", WRONG_PARTITION)
