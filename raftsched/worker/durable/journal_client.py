"""Reads and writes journals. The writes of all of a process's handlers share calls."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from raftsched.client.settings import Settings
from raftsched.client.transport.base import Transport
from raftsched.client.transport.channels import Credentials
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.client.transport.steps import Steps, result_of, run
from raftsched.v1.journal_service_pb2 import (
    JournalWrite,
    ReadJournalRequest,
    ReadJournalResponse,
    WriteJournalRequest,
    WriteResult,
)
from raftsched.worker.durable.replay import MOST_BYTES, MOST_WRITES

_SERVICE = "/raftsched.v1.JournalService/"
# Callers repeat a call for as long as their attempts last. This is how often they look.
_CALL_TIMEOUT_S = 6.0
# A batch waits only so long for the one before it, so a partition that is down holds up no others.
# Between these bounds, it waits for twice as long as the last successful call took.
_PATIENCE_S = 0.05
_MOST_PATIENCE_S = 0.5
_MOST_GATHERING_S = 0.05
_MOST_SENDERS = 64


class _Batch:
    def __init__(self) -> None:
        self.request = WriteJournalRequest()
        self.tenants: set[str] = set()
        self.size_bytes = 0
        self.writers = 0
        self.results: Future[Sequence[WriteResult]] = Future()

    def has_room(self) -> bool:
        return len(self.request.writes) < MOST_WRITES and self.size_bytes < MOST_BYTES


class _Lane:
    """Batches that are sent one after another.

    A call costs the cluster a commit in each of its partitions, however few writes it has. Handlers
    with short steps write again as soon as they are answered, so the next batch gives them a moment
    to join it. Otherwise they would form two groups that take turns, and need twice the commits.
    """

    def __init__(self) -> None:
        self.unsent: _Batch | None = None
        self.turn = threading.Lock()
        self.patience_s = _PATIENCE_S
        self._awaited_writers = 0
        self._gathered = threading.Event()
        self._gather_until_s = 0.0

    def note_writer(self) -> None:
        self._awaited_writers -= 1
        if self._awaited_writers == 0:
            self._gathered.set()

    def note_call(self, writers: int, took_s: float) -> None:
        """A cluster that is slow but answers is busy, and more calls would slow it further."""
        self.patience_s = max(min(2 * took_s, _MOST_PATIENCE_S), _PATIENCE_S)
        # Some of the writers have made their last step.
        self._awaited_writers = writers - writers // 4
        self._gather_until_s = time.monotonic() + min(took_s / 2, _MOST_GATHERING_S)
        self._gathered.clear()

    def gather(self) -> None:
        self._gathered.wait(max(self._gather_until_s - time.monotonic(), 0))


class JournalClient:
    """The cluster's journals. The writes that are made during one call go together in the next."""

    def __init__(self, transports: Sequence[Transport]) -> None:
        self._nodes = Nodes(transports, _CALL_TIMEOUT_S)
        self._lock = threading.Lock()
        # Repeats are apart, or those for a partition that is down would hold up every batch.
        self._first_sends, self._repeats = _Lane(), _Lane()
        self._senders = ThreadPoolExecutor(_MOST_SENDERS, "raftsched-journal")

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Make a client. Nothing connects until the first call."""
        credentials = Credentials(settings)
        return cls([GrpcTransport(endpoint, credentials) for endpoint in settings.endpoints])

    def read(self, request: ReadJournalRequest) -> Steps[ReadJournalResponse]:
        tries = Tries(self._nodes).prefer_leader(request.tenant, request.id)
        return self._nodes.read(_SERVICE + "ReadJournal", request, tries)

    def write(
        self, writes: list[JournalWrite], may_block: bool, is_repeat: bool
    ) -> Steps[Sequence[WriteResult]]:
        lane = self._repeats if is_repeat else self._first_sends
        size_bytes = sum(write.ByteSize() for write in writes)
        with self._lock:
            batch, is_first = lane.unsent, False
            if batch is None or not batch.has_room():
                batch = lane.unsent = _Batch()
                is_first = True
            offset = len(batch.request.writes)
            batch.request.writes.extend(writes)
            batch.tenants.add(writes[0].tenant)
            batch.size_bytes += size_bytes
            batch.writers += 1
            lane.note_writer()
        if is_first and may_block:  # This saves two hand-offs between threads.
            self._send(lane, batch)
        elif is_first:
            self._senders.submit(self._send, lane, batch)
        return (yield from result_of(batch.results))[offset : offset + len(writes)]

    def close(self) -> None:
        self._nodes.close()
        self._senders.shutdown(wait=False)

    def _send(self, lane: _Lane, batch: _Batch) -> None:
        has_turn = lane.turn.acquire(timeout=lane.patience_s)
        try:
            if has_turn and batch.has_room():
                lane.gather()
            with self._lock:
                if lane.unsent is batch:
                    lane.unsent = None
            start_s = time.monotonic()
            results = run(self._call(batch))
            if not any(result.HasField("error") for result in results):
                with self._lock:
                    lane.note_call(batch.writers, time.monotonic() - start_s)
            batch.results.set_result(results)
        except Exception as error:
            batch.results.set_exception(error)
        finally:
            if has_turn:
                lane.turn.release()

    def _call(self, batch: _Batch) -> Steps[Sequence[WriteResult]]:
        request = batch.request
        request.tenants.extend(batch.tenants)
        tries = Tries(self._nodes, blocking=True)
        tries.prefer_leader(request.writes[0].tenant, request.writes[0].task_id)
        response = yield from self._nodes.write(_SERVICE + "WriteJournal", request, tries)
        if len(request.writes) == 1:
            tries.routes.note_answer(response.forwarded)
        results: Sequence[WriteResult] = response.results
        return results
