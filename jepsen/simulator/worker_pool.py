"""The workers of a simulation. One that dies is replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from jepsen.simulator.faults import Faults
from jepsen.simulator.workers import Ledger, StreamWorker, UnaryWorker, Worker
from jepsen.simulator.world import World


class WorkerPool:
    def __init__(self, world: World, faults: Faults) -> None:
        self._world = world
        self._faults = faults
        self._numbers = count(1)
        self.ledger = Ledger()
        self.workers: list[Worker] = []

    def add_worker(self, kind: type[StreamWorker | UnaryWorker] = StreamWorker) -> Worker:
        self.workers.append(worker := kind(self._world, self.ledger, f"w{next(self._numbers)}"))
        return worker

    @contextmanager
    def kill(self, worker: Worker) -> Iterator[None]:
        with self._faults.noted("worker killed", [worker]) as evidence:
            worker.die()
            self.workers.remove(worker)
            evidence += [f"holding {task_id}" for task_id, _ in worker.held]
            yield
            self.add_worker(StreamWorker if isinstance(worker, StreamWorker) else UnaryWorker)

    def stop(self) -> None:
        for worker in self.workers:
            worker.die()
