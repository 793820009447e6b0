"""`Rig` runs one system's client and worker processes, submits tasks and waits for them to run."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec

from raftsched import Client
from raftsched.bench import sdk_roles
from raftsched.bench.processes import BenchProcess, cpu_s
from raftsched.bench.roles import Mode, Reply, Request
from raftsched.bench.runs import LOG_VARIABLE, POLL_S, Runs
from raftsched.bench.samples import samples
from raftsched.client.settings import Settings

Figures = dict[str, float]
# Opens a progress bar: takes a description and a total, and yields a function to report progress.
Progress = Callable[[str, float | None], AbstractContextManager[Callable[[float], None]]]

# Longer than a lease, so that tasks that are only delayed by a fault still count.
PATIENCE_S = 30.0


@contextmanager
def no_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    yield lambda done: None


@dataclass(frozen=True)
class System:
    """The commands for a system's client and worker. `servers` gives its local servers' pids."""

    client: Sequence[str]
    worker: Sequence[str]
    variables: Mapping[str, str]
    servers: Callable[[], Mapping[str, int]] = field(default=dict)


class Rig:
    """Entering it starts the client process. Leaving it kills that and all the others."""

    def __init__(self, system: System, directory: Path, progress: Progress = no_progress) -> None:
        self.progress = progress
        self.workers: list[BenchProcess] = []
        self._producers: list[BenchProcess] = []
        self._system = system
        self._directory = directory
        self._log_path = directory / "runs"
        self._variables = {**system.variables, LOG_VARIABLE: str(self._log_path)}
        self._next_number = 0

    def __enter__(self) -> Self:
        self._log_path.touch()
        self._client = BenchProcess("client", self._system.client, self._variables, self._directory)
        self._client.read_line()
        return self

    def __exit__(self, *_: object) -> None:
        for role in (self._client, *self._producers, *self.workers):
            role.kill()

    def start_workers(self, count: int) -> float:
        """Start workers until there are `count`. Returns when the new ones were told to begin."""
        present = len(self.workers)
        for number in range(present + 1, count + 1):
            command = self._system.worker
            self.workers.append(
                BenchProcess(f"worker{number}", command, self._variables, self._directory)
            )
        for worker in self.workers[present:]:
            worker.read_line()
        told_s = time.time()
        for worker in self.workers[present:]:
            worker.write_line(b"")
        return told_s

    def start_producers(self, count: int) -> None:
        """Start this many more client processes, for `submit_paced`."""
        present = len(self._producers)
        for number in range(present + 1, present + count + 1):
            command = self._system.client
            self._producers.append(
                BenchProcess(f"producer{number}", command, self._variables, self._directory)
            )
        for producer in self._producers[present:]:
            producer.read_line()

    def expect(self, count: int) -> Runs:
        """Reserve numbers for this many tasks, and return the object that tracks their runs."""
        numbers = range(self._next_number, self._next_number + count)
        self._next_number = numbers.stop
        return Runs(self._log_path, numbers)

    def submit(
        self, due_times_s: Iterable[float], mode: Mode = "bulk", *, random_ids: bool = False
    ) -> tuple[Runs, Reply]:
        """Submit a task for each due time. Making the tasks is not part of the measured time."""
        tasks = list(samples(self._next_number, due_times_s, random_ids=random_ids))
        runs = self.expect(len(tasks))
        with self.progress(f"Submitting {len(tasks):,} tasks", None):
            return runs, self._ask(Request(mode, tasks))

    def submit_paced(self, times_s: Sequence[Iterable[float]]) -> tuple[Runs, list[Reply]]:
        """Have each producer submit a task at each of its times, or once its last call returns.

        The tasks are numbered in the order of the producers, and then of their times.
        """
        number, requests = self._next_number, []
        for own_s in times_s:
            tasks = list(samples(number, own_s, random_ids=True))
            requests.append(msgspec.json.encode(Request("paced", tasks)))
            number += len(tasks)
        runs = self.expect(number - self._next_number)
        with self.progress(f"Submitting {len(runs.numbers):,} tasks", None):
            for producer, request in zip(self._producers, requests, strict=True):
                producer.write_line(request)
            lines = [producer.read_line() for producer in self._producers]
        return runs, [msgspec.json.decode(line, type=Reply) for line in lines]

    def finish(self, runs: Runs) -> tuple[float | None, Figures]:
        """Wait until the tasks have run, or nothing happens any more.

        Returns when their results were seen to be durable, if they were, and `cpu_s` by then.
        """
        with self.progress("Running", len(runs.numbers)) as advance:
            while True:
                complete = runs.wait_for_lines(PATIENCE_S, advance)
                durable_s = self._wait_until_durable() if complete else None
                used_s = self.cpu_s()
                runs.read()
                for worker in self.workers:
                    worker.check()
                if not (complete and runs.missing):
                    return durable_s, used_s

    def cpu_s(self) -> Figures:
        """The CPU time so far of each server and worker."""
        pids = {**self._system.servers(), **{worker.name: worker.pid for worker in self.workers}}
        return {name: cpu_s(pid) for name, pid in pids.items()}

    def _wait_until_durable(self) -> float | None:
        deadline_s = time.monotonic() + PATIENCE_S
        while (reply := self._ask(Request("count"))).unfinished and time.monotonic() < deadline_s:
            time.sleep(POLL_S / 4)
        return reply.end_s if reply.unfinished == 0 else None

    def _ask(self, request: Request) -> Reply:
        self._client.write_line(msgspec.json.encode(request))
        return msgspec.json.decode(self._client.read_line(), type=Reply)


class ClusterRig(Rig):
    """A rig on raftsched, which also has a client in this process."""

    def __init__(
        self,
        settings: Settings,
        options: sdk_roles.Options,
        directory: Path,
        progress: Progress = no_progress,
        servers: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        def command(role: str) -> list[str]:
            encoded = msgspec.json.encode(options).decode()
            return [sys.executable, "-m", sdk_roles.__name__, role, encoded]

        system = System(command("client"), command("worker"), settings.variables, servers)
        super().__init__(system, directory, progress)
        self.client = Client(**settings.arguments)
        self.queue = options.queue
        self.producer = sdk_roles.SdkProducer(self.client, options)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.client.close()

    def empty_queue(self, workers: int) -> None:
        """Run the tasks that a workload submitted and left behind. They must be due."""
        if not (total := self.producer.count_unfinished()):
            return
        self.start_workers(workers)
        with self.progress("Emptying the queue", total) as advance:
            while left := self.producer.count_unfinished():
                advance(total - left)
                for worker in self.workers:
                    worker.check()
                time.sleep(POLL_S)
