"""Measures what more nodes give, in two ways that need no more cores than one machine has.

Each node has a client and a worker of its own, as behind a load balancer. The tasks have random
ids and are due at once, and are measured from the first submission to the last durable result.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import repeat

import msgspec

from benchmarks.trials import throttle
from benchmarks.trials.trial import Rows, Trial, wait_until
from raftsched import Client
from raftsched.bench import sdk_roles
from raftsched.bench.processes import BenchProcess, cpu_s
from raftsched.bench.rig import PATIENCE_S
from raftsched.bench.runs import LOG_VARIABLE, Runs
from raftsched.bench.samples import samples
from raftsched.bench.workloads import Measurement, judged
from raftsched.client.settings import Settings

NODE_COUNTS = (3, 6, 9, 12)
TASKS = 120_000
THROTTLED_TASKS = 48_000
WARM_UP_TASKS = 1200
SETTLING_S = 2.5  # Writes that the nodes have put off are made within this time, and count too.
SHARE = 0.1  # of a core, for each node


def nodes(trial: Trial) -> Rows:
    cluster, options = trial.cluster, sdk_roles.Options("bench")
    pids = [node.process.pid for node in cluster.nodes if node.process]
    log_path, next_number = cluster.directory / "runs", 0

    def run(count: int) -> Measurement:
        nonlocal next_number
        runs = Runs(log_path, range(next_number, next_number + count))
        tasks = list(samples(next_number, repeat(time.time() - 1, count), random_ids=True))
        next_number += count
        shares = [tasks[first :: len(pids)] for first in range(len(pids))]
        before_s, start_s = [cpu_s(pid) for pid in pids], time.monotonic()
        with ThreadPoolExecutor(len(pids)) as pool:
            list(pool.map(sdk_roles.SdkProducer.submit_bulk, producers, shares))
        runs.wait_for_lines(PATIENCE_S, lambda _: None)
        wait_until(lambda: not producers[0].count_unfinished(), "the last results")
        elapsed_s = time.monotonic() - start_s
        time.sleep(SETTLING_S)
        used_s = [cpu_s(pid) - earlier_s for pid, earlier_s in zip(pids, before_s, strict=True)]
        runs.read()
        figures = {
            "per_s": count / elapsed_s,
            "busiest_cpu_us": max(used_s) / count * 1e6,
            "all_cpu_us": sum(used_s) / count * 1e6,
            "busiest_cpu_percent": max(used_s) / (elapsed_s + SETTLING_S) * 100,
        }
        return judged(runs.counts() | figures)

    log_path.write_bytes(b"")
    command = [sys.executable, "-m", sdk_roles.__name__, "worker"]
    command.append(msgspec.json.encode(options).decode())
    with ExitStack() as stack:
        producers, workers = [], []
        for number, node in enumerate(cluster.nodes):
            client = stack.enter_context(Client(node.address, timeout=PATIENCE_S))
            producers.append(sdk_roles.SdkProducer(client, options))
            variables = {**Settings((node.address,)).variables, LOG_VARIABLE: str(log_path)}
            workers.append(BenchProcess(f"worker{number}", command, variables, cluster.directory))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.read_line()
            worker.write_line(b"")
        trial.wait_until_balanced()
        run(trial.scaled(WARM_UP_TASKS))
        yield f"nodes-{len(pids)}", run(trial.scaled(TASKS))
        with _throttled(trial, pids):
            measured = run(trial.scaled(THROTTLED_TASKS))
        yield f"nodes-{len(pids)}-throttled", measured


@contextmanager
def _throttled(trial: Trial, pids: list[int]) -> Iterator[None]:
    command = [sys.executable, "-m", throttle.__name__, str(SHARE), *map(str, pids)]
    process = BenchProcess("throttle", command, {}, trial.cluster.directory)
    try:
        process.read_line()
        yield
    finally:
        process.write_line(b"")
        process.read_line()
        process.kill()
