"""Counts a large virtual cluster's messages: `python -m benchmarks.large NODES PARTITIONS WORKERS`.

With several numbers of workers, it grows through them.
It prints a row as each stage ends, so a run that is cut short still reports the earlier ones.
"""

import asyncio
import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import psutil

from raftsched import limits
from raftsched.node.messages import PeerCall, PeerMessage
from raftsched.node.monitoring.alerter import CHECK_S
from raftsched.node.network.peers import Peers
from raftsched.testing.virtual_cluster import Machine, VirtualCluster
from raftsched.testing.virtual_loop import VirtualLoop
from raftsched.v1 import task_pb2, task_service_pb2
from raftsched.v1 import worker_service_pb2 as pb

DEFAULT_SIZE = 100, 1024, 2000
HEARTBEAT_S = 1
IDLE_S = 0.9  # a whole number of the periods of statuses
TASKS = 200  # submitted one at a time, within a second

Row = dict[str, object]


class Worker:
    """A stream that reports each task at once."""

    def __init__(self, machine: Machine, number: int, phase_s: float) -> None:
        self.finished = 0
        self._requests: asyncio.Queue[pb.WorkRequest] = asyncio.Queue()
        hello = pb.Hello(worker=pb.Worker(session_id=f"w{number}", name="w"), stream_number=1)
        self._requests.put_nowait(pb.WorkRequest(hello=hello, capacity=pb.Capacity(slots=16)))
        self.stream = asyncio.create_task(machine.work(self._requests.get, self._take))
        self._beating = asyncio.create_task(self._beat(phase_s))

    async def _beat(self, phase_s: float) -> None:
        await asyncio.sleep(phase_s)
        for number in count(1):
            self._requests.put_nowait(pb.WorkRequest(heartbeat=number))
            await asyncio.sleep(HEARTBEAT_S)

    async def _take(self, response: pb.WorkResponse) -> None:
        self.finished += len(response.receipts)
        for task in response.tasks:
            request = pb.WorkRequest()
            request.reports.add(
                task_id=task.id,
                fencing_token=task.fencing_token,
                outcome=task_pb2.OUTCOME_SUCCEEDED,
            )
            self._requests.put_nowait(request)


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Counts the messages between nodes by their type, and calls by their request's."""
    counts: Counter[str] = Counter()
    send = Peers.send

    def counted(peers: Peers, node: int, message: PeerMessage) -> None:
        if node in peers.known:
            counts[
                type(message.request if isinstance(message, PeerCall) else message).__name__
            ] += 1
        send(peers, node, message)

    with patch.object(Peers, "send", counted):
        yield counts


async def measure(
    nodes: int, partitions: int, worker_counts: Sequence[int], report: Callable[[Row], None]
) -> None:
    cluster = VirtualCluster(nodes)
    workers: list[Worker] = []

    async def messages_of(work: Awaitable[object]) -> Counter[str]:
        with counting() as counts:
            await work
        for worker in workers:
            if worker.stream.done():
                worker.stream.result()
        if cluster.crashes:
            raise cluster.crashes[0]
        return counts

    async def submit(id: str) -> None:
        await asyncio.sleep(cluster.random.random())
        request = task_service_pb2.SubmitTaskRequest(task=task_pb2.NewTask(id=id, type="job"))
        await cluster.random.choice(cluster.machines).call(
            "/raftsched.v1.TaskService/SubmitTask", request
        )

    async def run_tasks() -> None:
        goal = sum(each.finished for each in workers) + TASKS
        await asyncio.gather(*(submit(f"{len(workers)}-{n}") for n in range(TASKS)))
        while sum(each.finished for each in workers) < goal:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def settle() -> None:
        """Waits until no worker attaches and no group sends anything."""
        busy = {"Attach", "Introduce", "WatchOffers", "RaftMessage"}
        while (await messages_of(asyncio.sleep(0.3))).keys() & busy:
            pass

    # A real cluster gets past this limit by splitting, which would take most of the run.
    with patch.object(limits, "MAX_PARTITIONS", partitions):
        await cluster.start(partitions)
    await asyncio.sleep(CHECK_S + 1)  # The alert rules read each partition once.
    for total in (0, *worker_counts):
        for number in range(len(workers), total):
            phase_s = cluster.random.uniform(0, HEARTBEAT_S)
            workers.append(Worker(cluster.machines[number % nodes], number, phase_s))
        await settle()
        idle = await messages_of(asyncio.sleep(IDLE_S))
        by_type = {name: round(number / IDLE_S) for name, number in idle.items()}
        report({"workers": total, "in_an_idle_second": sum(by_type.values()), "by_type": by_type})
        if workers:
            began_s = cluster.loop.time()
            busy = await messages_of(run_tasks())
            took_s = cluster.loop.time() - began_s
            # Tasks make these more frequent, but each pair of nodes has a bounded number a second.
            periodic = busy.pop("PeerStatus", 0) + busy.pop("Heartbeats", 0)
            report({"workers": total, "periodic_in_a_busy_second": round(periodic / took_s)})
            each_task = {name: number / TASKS for name, number in busy.items()}
            report({"workers": total, "for_a_task": busy.total() / TASKS, "by_type": each_task})
    cluster.stop()


def main(nodes: int, partitions: int, *worker_counts: int) -> None:
    def report(row: Row) -> None:
        memory_mb = psutil.Process().memory_info().rss // 10**6
        print(json.dumps(row | {"cpu_s": round(time.process_time()), "mb": memory_mb}), flush=True)

    gc.set_threshold(50_000, 20, 100)  # as in a real node
    loop = VirtualLoop()
    loop.run_until_complete(measure(nodes, partitions, worker_counts, report))
    loop.dispose()


if __name__ == "__main__":
    main(*(map(int, sys.argv[1:]) if sys.argv[1:] else DEFAULT_SIZE))
