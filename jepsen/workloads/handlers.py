"""The handlers of the built-in workloads. Most return their token, to show whose result won."""

import asyncio
import os
import time
from pathlib import Path

import raftsched
from jepsen.rig.arguments import DIRECTORY_VARIABLE
from jepsen.workloads import ledger_database

app = raftsched.App()


class PlannedFailure(Exception):
    pass


@app.task(retry_delay=0.2, max_retry_delay=1, max_attempts=6, max_lost_leases=10)
async def work(duration_s: float, failures: int = 0) -> int:
    await asyncio.sleep(duration_s)
    return _token_after(failures)


@app.task(retry_delay=0.2, max_retry_delay=1, max_attempts=6, max_lost_leases=10)
def pay(amount: int, duration_s: float, failures: int) -> int:
    # Sleep before and after posting, so that faults strike on both sides of it.
    time.sleep(duration_s / 2)
    ledger_database.post(Path(os.environ[DIRECTORY_VARIABLE]), raftsched.context(), amount)
    time.sleep(duration_s / 2)
    return _token_after(failures)


@app.task(queue="limited", max_lost_leases=10)
async def limited_work(duration_s: float) -> int:
    await asyncio.sleep(duration_s)
    return _token_after(failures=0)


# A dead letter would hold its key for the rest of the run.
@app.task(queue="ordered", retry_delay=0.2, max_retry_delay=1, max_attempts=99, max_lost_leases=99)
async def ordered_work(duration_s: float, failures: int) -> int:
    await asyncio.sleep(duration_s)
    return _token_after(failures)


@app.batch(max_size=8, max_wait=0.1, retry_delay=0.2, max_attempts=6, max_lost_leases=10)
def batched_work(failures: list[int]) -> list[int | Exception]:
    time.sleep(0.05)
    return [
        PlannedFailure() if item.attempt <= planned else item.fencing_token
        for item, planned in zip(raftsched.context().items, failures, strict=True)
    ]


@app.task(max_lost_leases=99)
async def echo(value: int, duration_s: float) -> int:
    await asyncio.sleep(duration_s)
    return value


def _token_after(failures: int) -> int:
    context = raftsched.context()
    if context.attempt <= failures:
        raise PlannedFailure
    return context.fencing_token
