"""Batch writes that the cluster answers item by item. Only the items that failed are retried."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from raftsched.client.transport.failover import Tries, given_up
from raftsched.client.transport.steps import Steps
from raftsched.errors import OutcomeUnknown, QuotaExceeded, RaftschedError, Unavailable, error_from
from raftsched.v1 import task_pb2


@dataclass(frozen=True, slots=True)
class Refusal:
    """An item of a batch that was refused, or whose outcome is unknown. `error` says which."""

    index: int
    """Its position in the input, from 0."""
    id: str | None
    error: RaftschedError


class BatchError(RaftschedError):
    """Some items of a batch were refused. `refused` lists them; those in `accepted` took effect."""

    default_reason = "ITEMS_REFUSED"
    accepted: Sequence[Any] = ()
    refused: Sequence[Refusal] = ()


class BatchUnavailable(BatchError, Unavailable):
    """The cluster could not be reached, and no item took effect."""

    default_reason = Unavailable.default_reason


class BatchOutcomeUnknown(BatchError, OutcomeUnknown):
    """The cluster became unreachable during the batch. Items in neither list were not sent."""

    default_reason = OutcomeUnknown.default_reason


def item_error(error: task_pb2.Error) -> RaftschedError:
    return error_from(error.code, error.reason, error.message, error.retry_delay.ToMicroseconds())


def raise_for_refusals(outcomes: Sequence[object]) -> None:
    refused = [outcome for outcome in outcomes if isinstance(outcome, Refusal)]
    if not refused:
        return
    accepted = [outcome for outcome in outcomes if not isinstance(outcome, Refusal)]
    kind = BatchError
    if any(isinstance(item.error, Unavailable) for item in refused):
        in_doubt = any(isinstance(item.error, OutcomeUnknown) for item in refused)
        kind = BatchOutcomeUnknown if accepted or in_doubt else BatchUnavailable
    causes = "; ".join(f"item {item.index} ({item.id}): {item.error}" for item in refused[:5])
    more = "; ..." if len(refused) > 5 else ""
    error = kind(f"{len(refused)} of {len(outcomes)} items failed: {causes}{more}")
    error.accepted, error.refused = accepted, refused
    raise error


class ItemizedCall:
    """A batch call with retries for each item. One thread runs `send`; any may wait for items.

    The items are in the repeated field `field` of `request`. The response has one entry in
    `results` for each, with an optional `error`.
    """

    def __init__(self, method: str, request: Any, field: str) -> None:
        self.request = request
        self.results: Any = None
        self.errors: dict[int, RaftschedError] = {}
        # This future completes after each send, and is replaced if another send will follow.
        self.progress: Future[None] = Future()
        self._method = method
        self._field = field
        self._unsettled: dict[int, RaftschedError] | None = None
        self._in_doubt: set[int] = set()

    def settled(self, index: int | None = None) -> Steps[None]:
        """Wait for one item's final answer, or for every item's."""
        while True:
            progress, unsettled = self.progress, self._unsettled
            if unsettled is None or (unsettled if index is None else index in unsettled):
                yield progress
            else:
                return

    def send(self, tries: Tries) -> Steps[None]:
        indexes: Sequence[int] = range(len(getattr(self.request, self._field)))
        if self.errors:  # These items were refused before they could be sent.
            indexes = [index for index in indexes if index not in self.errors]
        try:
            while indexes and (failed := (yield from self._send_once(tries, indexes))):
                tries.leave_node()
                self._publish(failed)
                if not (yield from tries.prepare_next()):
                    for index, error in failed.items():
                        self.errors[index] = given_up(error, index in self._in_doubt)
                    break
                indexes = list(failed)
        except Exception as fault:
            if tries.blocking:  # It is the caller's own, as from a signal's handler.
                raise
            # This may run in the background, where raising would leave the waiters hanging.
            unknown = OutcomeUnknown(f"the call broke off: {fault!r}")
            unknown.__cause__ = fault
            self.errors.update(dict.fromkeys(indexes, unknown))
        self._publish({})

    def _send_once(self, tries: Tries, indexes: Sequence[int]) -> Steps[dict[int, RaftschedError]]:
        """Send these items, and return the errors of those that should be retried."""
        try:
            request = self.request if self.results is None else self._request_for(indexes)
            results = (yield from self._ask(tries, request)).results
        except RaftschedError as error:
            failed = dict.fromkeys(indexes, error)
        else:
            if self.results is None:
                self.results = results
            else:
                for index, result in zip(indexes, results, strict=True):
                    self.results[index].CopyFrom(result)
            failed = {
                index: item_error(result.error)
                for index, result in zip(indexes, results, strict=True)
                if result.HasField("error")
            }
        for index in self._in_doubt.intersection(failed):
            if isinstance(refusal := failed[index], QuotaExceeded):
                # An earlier send that got no answer may still arrive and fit within the quota.
                self.errors[index] = OutcomeUnknown(refusal.message, "", refusal.retry_after_us)
                del failed[index]
        self._in_doubt.update(i for i, error in failed.items() if isinstance(error, OutcomeUnknown))
        self.errors.update((i, error) for i, error in failed.items() if not error.retryable)
        return {index: error for index, error in failed.items() if error.retryable}

    def _ask(self, tries: Tries, request: Any) -> Steps[Any]:
        return tries.send(self._method, request)

    def _request_for(self, indexes: Sequence[int]) -> Any:
        request = type(self.request)()
        request.CopyFrom(self.request)
        request.ClearField(self._field)
        items = getattr(self.request, self._field)
        getattr(request, self._field).extend(items[index] for index in indexes)
        return request

    def _publish(self, unsettled: dict[int, RaftschedError]) -> None:
        # The order matters: a waiter that reads the old `_unsettled` must hold the old future,
        # which is about to complete.
        self._unsettled = unsettled
        progress = self.progress
        if unsettled:
            self.progress = Future()
        progress.set_result(None)
