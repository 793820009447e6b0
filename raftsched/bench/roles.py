"""The protocol between a rig and its client and worker processes: one line of JSON each way.

The processes of every benchmarked system call `serve_client` or `serve_worker`.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from raftsched.bench.samples import Sample

# "paced" waits until each task's due time, and then submits it to run at once.
Mode = Literal["bulk", "serial", "concurrent", "paced"]


class Request(msgspec.Struct):
    mode: Mode | Literal["count"]
    samples: list[Sample] = []


class Reply(msgspec.Struct):
    elapsed_s: float
    cpu_s: float
    end_s: float
    calls_s: list[float] = []
    unfinished: int | None = None
    called_s: list[float] = []  # when each paced call began


class Producer(Protocol):
    """A system's client. Each submission returns once it has been acknowledged."""

    def submit_one(self, sample: Sample) -> None: ...

    def submit_now(self, sample: Sample) -> None:
        """Submit a task without a due time."""

    def submit_bulk(self, samples: list[Sample]) -> None: ...

    def submit_concurrently(self, samples: list[Sample]) -> None:
        """Submit with one call per task, and many calls at once."""

    def count_unfinished(self) -> int | None:
        """Count the tasks that have no durable result yet, or return None if it cannot tell."""


def serve_client(producer: Producer) -> None:
    say_ready()
    for line in sys.stdin.buffer:
        request = msgspec.json.decode(line, type=Request)
        # A real producer does not hold its whole input, so keep the garbage collector from walking
        # it.
        gc.freeze()
        print(msgspec.json.encode(_answer(producer, request)).decode(), flush=True)


def serve_worker(work: Callable[[], object]) -> None:
    """Start when the rig says so, so that imports are not timed, and exit when the rig does."""

    def follow_rig() -> None:
        while os.read(0, 1):
            pass
        os._exit(0)

    say_ready()
    if os.read(0, 1):
        threading.Thread(target=follow_rig, daemon=True).start()
        work()


def say_ready() -> None:
    print("ready", flush=True)


def _answer(producer: Producer, request: Request) -> Reply:
    calls_s, called_s, unfinished = [], [], None
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    match request.mode:
        case "bulk":
            producer.submit_bulk(request.samples)
        case "concurrent":
            producer.submit_concurrently(request.samples)
        case "serial":
            for sample in request.samples:
                began_s = time.perf_counter()
                producer.submit_one(sample)
                calls_s.append(time.perf_counter() - began_s)
        case "paced":
            for sample in request.samples:
                while (early_s := sample.payload["due_s"] - time.time()) > 0:
                    time.sleep(early_s)
                called_s.append(time.time())
                producer.submit_now(sample)
                calls_s.append(time.time() - called_s[-1])
        case "count":
            unfinished = producer.count_unfinished()
    elapsed_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
    return Reply(elapsed_s, cpu_s, time.time(), calls_s, unfinished, called_s)
