"""Times the searches of someone on call, among ten million finished tasks.

A week of history cannot be submitted in the past. So the nodes are stopped, the real state machine
applies a week of log entries to their stores, and they are started again with cold caches. Only
Raft is left out, which no search reads.
"""

import asyncio
import itertools
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from msgspec import msgpack

from benchmarks.trials.trial import Rows, Trial
from raftsched import Client, ids
from raftsched.bench.rig import Figures
from raftsched.bench.workloads import Measurement
from raftsched.core.finding.building import IndexProgress, IndexTasks
from raftsched.core.machine import partition as machine
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.segments import read_segments
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks.commands import Complete, Grant, GrantOrder, Report, Submission, Submit
from raftsched.core.tasks.records import Outcome
from raftsched.core.tasks.spec import Spec
from raftsched.limits import DAY_US, HOUR_US, SECOND_US
from raftsched.storage import keys
from raftsched.storage.rocks import StateStore, new_block_cache

TASKS = 10_000_000
HISTORY_US = 7 * DAY_US
CUSTOMERS = 100
ASKED_CUSTOMERS = 20
# One task in this many fails: usually, and in the last hour.
USUAL_FAILURES, INCIDENT_FAILURES = 50, 5

_TENANT = "finding"
_BATCH_TASKS, _ENTRY_BATCHES = 25, 10
_PAYLOAD = b'{"user":48213,"order":"5f1c9a7e-3b2d-4c8f","template":"receipt"}'
_ERRORS = "TimeoutError: order {} took 30 s", "HTTP 503 for order {}", "KeyError: order {}"


def finding(trial: Trial) -> Rows:
    cluster, start_s = trial.cluster, time.monotonic()
    end_us = time.time_ns() // 1000
    with Client(cluster.endpoints, tenant=_TENANT) as client:
        client.dead_letter_summary()  # This answers once every partition keeps the indexes.
        partitions = client.cluster_status().partitions
    entries = trial.scaled(TASKS // (len(partitions) * _BATCH_TASKS * _ENTRY_BATCHES))
    cluster.stop()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        built = [
            pool.submit(
                _build,
                [node.data_dir / "state" / str(each.id) for node in cluster.nodes],
                range(each.first_slot, each.last_slot + 1),
                entries,
                end_us,
            )
            for each in partitions
        ]
        recent = sum((each.result() for each in built), Counter[str]())
    cluster.start()
    trial.wait_until_balanced()
    figures: Figures = {"building_s": time.monotonic() - start_s}
    since = datetime.fromtimestamp((end_us - HOUR_US) / SECOND_US, UTC)
    with Client(cluster.endpoints, tenant=_TENANT) as client:
        figures |= _search(client, since, recent)
    yield "finding", Measurement(figures | trial.memory())


def _search(client: Client, since: datetime, recent: Counter[str]) -> Figures:
    """`recent` has the right answers: each customer's failures since that time."""
    times_ms, found, wrong = [], 0, 0
    for customer, count in recent.most_common(ASKED_CUSTOMERS):
        failures = partial(client.dead_letters, labels={"customer": customer}, finished_since=since)
        took_ms, tasks = _timed(failures)
        times_ms.append(took_ms)
        found, wrong = found + len(tasks), wrong + (len(tasks) != count)

    def first_page(**filters: Any) -> float:
        return _timed(lambda: itertools.islice(client.list(page_size=100, **filters), 100))[0]

    summary_ms, groups = _timed(client.dead_letter_summary)
    [queue] = client.queues()
    return {
        "tasks": queue.succeeded + queue.failed,
        "dead_letters": sum(group.count for group in groups),
        "found_a_customer": found / len(times_ms),
        "wrong_answers": wrong,
        "customer_p50_ms": statistics.median(times_ms),
        "customer_max_ms": max(times_ms),
        "summary_ms": summary_ms,
        "group_page_ms": first_page(error_group=groups[0].id),
        "newest_page_ms": first_page(sort="newest"),
    }


def _timed(read: Callable[[], Iterable[Any]]) -> tuple[float, list[Any]]:
    start_s = time.monotonic()
    items = list(read())
    return (time.monotonic() - start_s) * 1000, items


def _build(replicas: list[Path], slots: range, entries: int, end_us: int) -> Counter[str]:
    """Fills a partition's replicas. Returns each customer's failures in the last hour."""
    cache = new_block_cache()
    first = StateStore(replicas[0], cache, create=False)
    recent = _run_history(store := WriteBack(first), slots, entries, end_us)
    store.drain()
    for path in replicas[1:]:
        # Each replica keeps its own place in its Raft log.
        replica = StateStore(path, cache, create=False)
        position = replica.get(keys.POSITION)
        replica.close()
        shutil.rmtree(path)
        first.copy_to(path)
        _flush_and_close(StateStore(path, cache, create=False), {keys.POSITION: position})
    _flush_and_close(first, {})
    return recent


def _flush_and_close(store: StateStore, changes: dict[bytes, bytes | None]) -> None:
    store.write(changes)
    asyncio.run(store.sync())
    store.close()


def _run_history(store: WriteBack, slots: range, entries: int, end_us: int) -> Counter[str]:
    def apply(now_us: int, *commands: object) -> list[Any]:
        applied = machine.apply(store, encode_batch(now_us, [*map(msgpack.encode, commands)]))
        store.write(applied.changes, applied.tasks)
        return applied.answers

    # The entry that began the indexes may be in the Raft log and not yet in the store.
    apply(end_us - HISTORY_US, IndexTasks([], IndexProgress(b"")))
    customers = [f"c{number}" for number in range(CUSTOMERS)]
    specs = {each: Spec(_TENANT, "job", labels=(("customer", each),)) for each in customers}
    # Like the SDK's, these ids sort by time, and those of a batch share a root.
    every_root = (f"{number:027x}" for number in itertools.count())
    roots = (each for each in every_root if ids.slot_of(_TENANT, each) in slots)
    turns, session = itertools.cycle(customers), keys.session(_TENANT, "builder")
    recent: Counter[str] = Counter()
    for left in reversed(range(entries)):
        now_us = (end_us - HISTORY_US * left // entries) // SECOND_US * SECOND_US
        is_recent = now_us >= end_us - HOUR_US
        submits, owners = [], {}
        for root, customer in zip(itertools.islice(roots, _ENTRY_BATCHES), turns, strict=False):
            tasks = [Submission(f"{root}~~{n}", 0, _PAYLOAD, 0, 0) for n in range(_BATCH_TASKS)]
            submits.append(Submit(_TENANT, "bench", root, [specs[customer].encode()], tasks))
            owners[root] = customer
        apply(now_us, *submits)
        ready = read_segments(store, specs[customers[0]].lane, now_us // 1000)
        picks = [(key, len(segment.members)) for key, segment in ready]
        [[leased]] = apply(now_us, Grant([GrantOrder(session, "builder", SECOND_US, picks)]))
        reports = [
            Report(keys.id_of(key), record.attempts[-1].token, Outcome.SUCCEEDED)
            for key, record in leased
        ]
        every = INCIDENT_FAILURES if is_recent else USUAL_FAILURES
        for number, report in enumerate(reports[left % every :: every]):
            report.outcome = Outcome.FAILED_PERMANENTLY
            report.error = _ERRORS[number % len(_ERRORS)].format(left)
            recent[owners[ids.root_of(report.id)]] += is_recent
        apply(now_us, Complete(_TENANT, reports))
    return recent
