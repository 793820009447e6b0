"""A real worker, which records each start of a handler and each receipt for a report."""

import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

from msgspec import json

import raftsched
from jepsen.history import Receipt, Start
from jepsen.recorder import Recorder, now_us
from jepsen.rig.arguments import DIRECTORY_VARIABLE, LEASE_S, SERVING, WorkerArguments
from raftsched.client.enums import Outcome
from raftsched.v1 import task_pb2, worker_service_pb2
from raftsched.worker.connection.pending_reports import PendingReports
from raftsched.worker.execution.attempt import LeaseKey
from raftsched.worker.execution.invoke import Ending
from raftsched.worker.handler import Handler


def _recording_starts(handler: Handler, recorder: Recorder, worker: str) -> Handler:
    def note() -> Callable[..., Any]:
        at_us, context = now_us(), raftsched.context()
        for task in (each.leased for each in (context.items if handler.batch else [context])):
            due_us = task.due_time.ToMicroseconds() or task.scheduled_time.ToMicroseconds()
            recorder.record(Start(task.id, task.fencing_token, at_us, due_us, worker))
        return handler.function

    def call(*args: Any, **kwargs: Any) -> Any:
        return note()(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await note()(*args, **kwargs)

    recording = wraps(handler.function)(call_async if handler.is_async else call)
    return replace(handler, function=recording, isolate=False)


def _record_receipts(recorder: Recorder) -> None:
    put, acknowledge = PendingReports.put, PendingReports.acknowledge
    reports: dict[LeaseKey, tuple[Outcome, bytes, int]] = {}

    def noting_put(self: PendingReports, key: LeaseKey, ending: Ending) -> None:
        if isinstance(ending, bytes):
            reports[key] = Outcome.SUCCEEDED, ending, now_us()
        else:
            name = task_pb2.Outcome.Name(ending.outcome).removeprefix("OUTCOME_")
            reports[key] = Outcome(name), ending.result, now_us()
        put(self, key, ending)

    def noting_acknowledge(
        self: PendingReports, receipts: Iterable[worker_service_pb2.Receipt]
    ) -> None:
        receipts = list(receipts)
        for receipt in receipts:
            key = receipt.task_id, receipt.fencing_token, receipt.tenant
            if key in reports:
                outcome, result, sent_us = reports.pop(key)
                accepted, text = not receipt.HasField("error"), result.decode(errors="replace")
                recorder.record(Receipt(*key[:2], outcome, accepted, sent_us, text))
        acknowledge(self, receipts)

    PendingReports.put = noting_put  # type: ignore[method-assign]
    PendingReports.acknowledge = noting_acknowledge  # type: ignore[method-assign]


def _stop_with_harness(worker: raftsched.Worker) -> None:
    os.read(sys.stdin.fileno(), 1)
    worker.stop(drain=False)


def main(arguments: WorkerArguments) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)-8s %(message)s")
    recorder = Recorder(Path(os.environ[DIRECTORY_VARIABLE]), f"{arguments.name}-{now_us()}")
    _record_receipts(recorder)
    merged = raftsched.App()
    with ExitStack() as borrowed:
        for app in map(pkgutil.resolve_name, arguments.apps):
            # Whatever cluster the app names, its handlers must submit to this one.
            borrowed.enter_context(app.using(merged.client))
            for name, handler in app.handlers.items():
                if name in merged.handlers:
                    sys.exit(f"two of the apps have a handler named {name!r}")
                merged.handlers[name] = _recording_starts(handler, recorder, arguments.name)
        worker = raftsched.Worker(
            merged, concurrency=arguments.concurrency, lease=LEASE_S, name=arguments.name
        )
        threading.Thread(target=_stop_with_harness, args=[worker], daemon=True).start()
        logging.info("%s%s%s", arguments.name, SERVING, ", ".join(merged.handlers))
        worker.run()


if __name__ == "__main__":
    main(json.decode(sys.argv[1], type=WorkerArguments))
