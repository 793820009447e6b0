"""Runs the workloads' steps on threads, at the rate that each workload asks for."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from random import Random

from jepsen.rig.cluster import Cluster
from jepsen.workloads.session import Session
from jepsen.workloads.workload import Workload


class Load:
    def __init__(self, cluster: Cluster, workloads: Sequence[Workload], random: Random) -> None:
        self._winding_down = False
        self._closed = threading.Event()
        self._sessions: list[Session] = []
        self._drivers = [workload for workload in workloads for _ in range(workload.threads)]
        self._threads = ThreadPoolExecutor(len(self._drivers))
        self._last_steps = [threading.Event() for _ in self._drivers]
        self._futures: list[Future[None]] = []
        for number, workload in enumerate(self._drivers):
            name, own_random = f"{workload.name}{number}", Random(random.getrandbits(64))
            self._sessions.append(Session(name, cluster.nodes, cluster.recorder, own_random))

    def start(self, workloads: Sequence[Workload]) -> None:
        """Start some of the workloads. All must have been started before `wind_down`."""
        for number, workload in enumerate(self._drivers):
            if workload in workloads:
                self._futures.append(self._threads.submit(self._drive, workload, number))

    def wind_down(self) -> set[str]:
        """Stop submitting, and return the ids of all submitted tasks."""
        self._winding_down = True
        for last_step in self._last_steps:
            last_step.wait()
        return {task for session in self._sessions for task in session.tasks}

    def raise_failure(self) -> None:
        for future in self._futures:
            if future.done():
                future.result()

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown()
        for session in self._sessions:
            session.close()

    def _drive(self, workload: Workload, number: int) -> None:
        session = self._sessions[number]
        period_s, next_s = workload.threads / workload.steps_per_s, time.monotonic()
        try:
            while not self._closed.wait(max(0, next_s - time.monotonic())):
                next_s = time.monotonic() + session.random.uniform(0, 2 * period_s)
                if self._winding_down:
                    self._last_steps[number].set()
                    workload.wind_down(session)
                else:
                    workload.step(session)
        finally:
            self._last_steps[number].set()
