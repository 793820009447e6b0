"""What a heartbeat carries: the progress and logs of running attempts, and CPU and memory use."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator

import psutil

from raftsched import limits
from raftsched.v1.worker_service_pb2 import AwaitedTask, Resources, Update
from raftsched.worker.execution.notes import Notes
from raftsched.worker.task_context import Context

BYTES_A_HEARTBEAT = 256 * limits.KIB
MEASURE_EVERY_S = 2.0


class Updates:
    """Remembers what one stream has sent of each attempt's notes, so that only changes are sent."""

    def __init__(self) -> None:
        self._sent_revisions: dict[Context, int] = {}  # least recently sent first

    def changes(self, running: Collection[Context]) -> Iterator[Update]:
        sent = self._sent_revisions = {
            each: sent for each, sent in self._sent_revisions.items() if each in running
        }
        room = BYTES_A_HEARTBEAT
        for context in [*(each for each in running if each.notes and each not in sent), *sent]:
            if room > 0 and (notes := context.notes) and sent.get(context) != notes.revision:
                sent.pop(context, None)
                sent[context] = notes.revision
                update = update_of(context, notes)
                room -= update.ByteSize()
                yield update


def update_of(context: Context, notes: Notes) -> Update:
    awaited = notes.awaited
    return Update(
        task_id=context.task_id,
        fencing_token=context.fencing_token,
        tenant=context.tenant,
        progress=notes.progress,
        progress_message=context.encoded(notes.message, limits.MAX_PROGRESS_MESSAGE_BYTES),
        log=context.encoded(notes.output.text(), limits.MAX_LOG_BYTES),
        stopping=notes.stopping,
        deferred=notes.deferred,
        holdup=notes.holdup,
        awaited=AwaitedTask(**awaited._asdict()) if awaited else None,
    )


class ResourceMeter:
    """Measures the CPU and memory that the worker's processes use."""

    def __init__(self) -> None:
        self.latest: Resources | None = None
        self._cpu_s: dict[int, float] = {}
        self._measured_s = 0.0

    def measure(self, pids: Iterable[int], *, deadlocked: bool = False) -> None:
        """Update `latest`, unless it was measured within the last `MEASURE_EVERY_S`."""
        if self.latest is not None and time.monotonic() < self._measured_s + MEASURE_EVERY_S:
            return
        cpu_s, memory_bytes, now_s = {}, 0, time.monotonic()
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                memory_bytes += process.memory_info().rss
                cpu_s[pid] = sum(process.cpu_times()[:2])
        used_s = sum(total - self._cpu_s.get(pid, total) for pid, total in cpu_s.items())
        cores = max(used_s, 0) / (now_s - self._measured_s)
        self.latest = Resources(cpu_cores=cores, memory_bytes=memory_bytes, deadlocked=deadlocked)
        self._cpu_s, self._measured_s = cpu_s, now_s
