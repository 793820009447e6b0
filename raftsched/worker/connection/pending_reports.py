"""Tracks the leases that the worker holds, and keeps each report until a receipt confirms it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from raftsched import limits
from raftsched.v1.task_pb2 import OUTCOME_SUCCEEDED
from raftsched.v1.worker_service_pb2 import Receipt, WorkRequest
from raftsched.worker.execution.attempt import LeaseKey
from raftsched.worker.execution.invoke import Ending

logger = logging.getLogger("raftsched.worker.outbox")

MAX_REQUEST_BYTES = 2 * limits.MIB
# A batch stops growing here, so that its last report still fits in the request.
_BATCH_BYTES = MAX_REQUEST_BYTES - limits.MAX_RESULT_BYTES - 4 * limits.MAX_LOG_BYTES
# The most that a report takes besides its result or error. Measuring each would be slow.
_REPORT_BYTES = limits.MAX_ID_BYTES + limits.MAX_NAME_BYTES + 32


class PendingReports:
    """The session's outbox. Any thread may `put`; only the current stream calls the rest."""

    def __init__(self, on_round_trip: Callable[[float], None]) -> None:
        self.held: set[LeaseKey] = set()
        self.hurried: set[LeaseKey] = set()  # those held whose reports must be sent at once
        self.wakeup = threading.Event()  # set when the stream may have something to send
        self._unsent: deque[tuple[LeaseKey, Ending]] = deque()
        self._sent: dict[LeaseKey, Ending] = {}
        self._on_round_trip = on_round_trip
        self._timed: tuple[LeaseKey, float] | None = None  # one report at a time is timed

    @property
    def unsent(self) -> int:
        return len(self._unsent)

    @property
    def unacknowledged(self) -> int:
        return len(self._unsent) + len(self._sent)

    @property
    def may_wait(self) -> bool:
        """Whether nothing seems to wait for the unsent reports.

        With all receipts in, a caller may be submitting tasks one by one and waiting for each.
        """
        return bool(self._sent) and not self.hurried

    def put(self, key: LeaseKey, ending: Ending) -> None:
        self._unsent.append((key, ending))
        if not self.wakeup.is_set():
            self.wakeup.set()

    def put_all(self, endings: list[tuple[LeaseKey, Ending]]) -> None:
        self._unsent.extend(endings)
        self.wakeup.set()

    def take(self) -> WorkRequest:
        """Return a request with the next batch of reports, which may be empty."""
        request = WorkRequest()
        size = 0
        unsent, sent, add = self._unsent, self._sent, request.reports.add
        while unsent and size < _BATCH_BYTES:
            key, ending = unsent.popleft()
            sent[key] = ending
            report = add()
            if isinstance(ending, bytes):
                report.task_id, report.fencing_token, report.tenant = key
                report.outcome = OUTCOME_SUCCEEDED
                report.result = ending
                size += len(ending) + _REPORT_BYTES
            else:
                report.CopyFrom(ending)
                size += ending.ByteSize() + _REPORT_BYTES
        if size and self._timed is None:
            self._timed = key, time.monotonic()
        return request

    def acknowledge(self, receipts: Iterable[Receipt]) -> None:
        for receipt in receipts:
            key = receipt.task_id, receipt.fencing_token, receipt.tenant
            ending = self._sent.pop(key, None)
            if ending is None:
                continue
            self.held.discard(key)
            self.hurried.discard(key)
            if receipt.HasField("error") and (isinstance(ending, bytes) or ending.result):
                logger.warning("task %s: result refused: %s", key[0], receipt.error.message)
        if self._timed is not None and self._timed[0] not in self._sent:
            self._on_round_trip(time.monotonic() - self._timed[1])
            self._timed = None

    def rewind(self) -> None:
        """Queue again the reports that a closed stream sent without getting a receipt."""
        self._unsent.extendleft(reversed(self._sent.items()))
        self._sent.clear()
        self._timed = None
