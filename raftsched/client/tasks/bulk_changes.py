"""Cancelling, retrying and replaying all the tasks that match filters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from raftsched.client.enums import State
from raftsched.client.tasks.filters import Filters, list_request
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.steps import Steps
from raftsched.ids import new_id
from raftsched.v1 import bulk_service_pb2 as api

SAMPLE_IDS = 10

_CHANGE = "/raftsched.v1.BulkService/ChangeTasks"


@dataclass(frozen=True, slots=True)
class BulkTally:
    """What a change by filter has done so far, or in a dry run would have."""

    changed: int = 0
    skipped: int = 0
    """Those that matched and were left as they are: for their state, or as `refused`."""
    sample: tuple[str, ...] = ()
    """In a dry run, some of the ids."""
    resume: str | None = None
    """Pass it with the same filters to go on from here. None at the end."""
    refused: int = 0
    """Those of `skipped` that the cluster would not change, such as a run that has compensated."""
    reasons: tuple[str, ...] = ()
    """Why some of those were refused. Each names its task."""


class BulkOptions(Filters, total=False):
    """With no filter, `all` must be true. `on_progress` is called after each step."""

    all: bool
    dry_run: bool
    resume: str | None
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
        """Retry every task that matches. The state is required, since a success runs again too."""
        return self._change_matching(api.BULK_OPERATION_RETRY, state, options)

    def replay_matching(self, **options: Unpack[BulkOptions]) -> Steps[BulkTally]:
        """Run every dead letter that matches again."""
        return self._change_matching(api.BULK_OPERATION_REPLAY, None, options)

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
        request.filter.MergeFromString(list_request(state, filters).SerializeToString())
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
            )
            if on_progress is not None:
                on_progress(tally)
            if tally.resume is None:
                return tally
