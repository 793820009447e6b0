"""Client calls that cancel, retry, replay or purge all the tasks that match filters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Unpack

from raftsched.client.enums import State
from raftsched.client.tasks.filters import Filters, is_newer_than_first_release, list_request
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.steps import Steps
from raftsched.client.values.times import optional_instant, set_instant
from raftsched.ids import new_id
from raftsched.v1 import bulk_service_pb2 as api

SAMPLE_IDS = 10

_CHANGE = "/raftsched.v1.BulkService/ChangeTasks"


@dataclass(frozen=True, slots=True)
class BulkTally:
    """The counts of a bulk change so far. In a dry run, they say what it would have done."""

    changed: int = 0
    skipped: int = 0
    """Tasks that matched but were not changed, because of their state or as `refused`."""
    sample: tuple[str, ...] = ()
    """In a dry run, the ids of some tasks that would change."""
    resume: str | None = None
    """Pass this as `resume`, with the same filters, to continue from here. None at the end."""
    refused: int = 0
    """The skipped tasks that the cluster would not change, such as a run that has compensated."""
    reasons: tuple[str, ...] = ()
    """The reasons for some of the refusals. Each names its task."""
    as_of: datetime | None = None
    """In a dry run, when it counted. Pass this as `as_of` to change only the tasks it counted."""


class BulkOptions(Filters, total=False):
    """The filters and options of a bulk change. With no filter, `all` must be true.

    `on_progress` is called with the counts so far after each page of tasks. With `as_of`, ages
    count from that time, and tasks that have come to match since then are left alone.
    """

    all: bool
    dry_run: bool
    resume: str | None
    as_of: datetime | None
    on_progress: Callable[[BulkTally], object]


class BulkOperations:
    _nodes: Nodes
    _tenant: str

    def cancel_matching(
        self, *, state: State | str | None = None, **options: Unpack[BulkOptions]
    ) -> Steps[BulkTally]:
        """Cancel every unfinished task that matches."""
        return self._change_matching(api.BULK_OPERATION_CANCEL, state, options)

    def retry_matching(
        self, *, state: State | str, **options: Unpack[BulkOptions]
    ) -> Steps[BulkTally]:
        """Retry every task that matches. `state` is required, since successes can rerun too."""
        return self._change_matching(api.BULK_OPERATION_RETRY, state, options)

    def replay_matching(self, **options: Unpack[BulkOptions]) -> Steps[BulkTally]:
        """Replay every dead letter that matches."""
        return self._change_matching(api.BULK_OPERATION_REPLAY, None, options)

    def purge_matching(self, **options: Unpack[BulkOptions]) -> Steps[BulkTally]:
        """Delete every dead letter that matches."""
        return self._change_matching(api.BULK_OPERATION_PURGE, None, options)

    def _change_matching(
        self, operation: api.BulkOperation.ValueType, state: Any, options: Mapping[str, Any]
    ) -> Steps[BulkTally]:
        filters = dict(options)
        on_progress = filters.pop("on_progress", None)
        request = api.ChangeTasksRequest(
            tenant=self._tenant,
            operation=operation,
            all=filters.pop("all", False),
            dry_run=filters.pop("dry_run", False),
            page_token=filters.pop("resume", None) or "",
            request_id=new_id(),
        )
        if (as_of := filters.pop("as_of", None)) is not None:
            set_instant(request.as_of_time, as_of, "as_of")
        listing = list_request(state, filters)
        request.filter.MergeFromString(listing.SerializeToString())
        if is_newer_than_first_release(listing):
            request.page_token = request.page_token or "first"  # which that release refuses
        send = self._nodes.read if request.dry_run else self._nodes.write
        tally = BulkTally()
        while True:
            step = yield from send(_CHANGE, request)
            request.page_token = step.next_page_token
            reasons = [error.message for _, error in sorted(step.refusals.items())]
            tally = BulkTally(
                tally.changed + step.changed_count,
                tally.skipped + step.skipped_count,
                (*tally.sample, *step.ids[: SAMPLE_IDS - len(tally.sample)]),
                step.next_page_token or None,
                tally.refused + len(reasons),
                (*tally.reasons, *reasons)[:SAMPLE_IDS],
                optional_instant(step, "as_of_time"),
            )
            if on_progress is not None:
                on_progress(tally)
            if tally.resume is None:
                return tally
