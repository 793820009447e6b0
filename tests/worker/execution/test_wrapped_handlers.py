"""An `async def` under decorators that are plain functions."""

import asyncio
import contextvars
import functools
import threading
from decimal import Decimal

import pytest

import raftsched
from raftsched.worker import Handler
from raftsched.worker.execution.invoke import run_async, run_sync
from tests.worker.scripted import leased

user = contextvars.ContextVar("user")


def wrapped(call):
    """A decorator whose wrapper gives `call` the handler's coroutine."""

    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            user.set("ada")
            return call(function(*args, **kwargs))

        return wrapper

    return decorate


passing_on = wrapped(lambda coroutine: coroutine)


async def triple(amount: Decimal):
    await asyncio.sleep(0)
    return [amount * 3, user.get(), raftsched.context().task_id]


@pytest.mark.parametrize(
    "function",
    [passing_on(triple), passing_on(passing_on(triple)), wrapped(asyncio.run)(triple)],
    ids=["once", "twice", "asyncio.run"],
)
def test_it_is_awaited_with_its_arguments_and_the_decorators_variables(function):
    report = run_sync(Handler("h", function), leased("h", payload=b'{"amount": "10"}'))
    assert (report.error, report.result) == ("", b'["30","ada","t"]')


def test_it_shares_the_workers_loop_and_is_cancelled_at_its_timeout(app):
    loops = []

    @app.task
    async def plain():
        loops.append(asyncio.get_running_loop())

    @app.task(timeout=0.5, cancel_grace=0, max_attempts=1)
    @passing_on
    async def endless():
        loops.append(asyncio.get_running_loop())
        await asyncio.Event().wait()

    with raftsched.Worker(app):
        tasks = [app.client.wait(each.submit().id, timeout=60) for each in (plain, endless)]
    assert tasks[1].attempts[0].outcome is raftsched.Outcome.TIMED_OUT
    assert loops[0] is loops[1]


def test_a_cancelled_attempt_lasts_as_long_as_its_decorator_blocks():
    entered, release = threading.Event(), threading.Event()

    def block(coroutine):
        entered.set()
        release.wait()
        return coroutine

    async def main():
        task = leased("h", payload=b'{"amount": 1}')
        attempt = asyncio.create_task(run_async(Handler("h", wrapped(block)(triple)), task))
        await asyncio.to_thread(entered.wait)
        attempt.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        was_running = not attempt.done()
        release.set()
        await asyncio.wait([attempt])
        return was_running, attempt.cancelled()

    assert asyncio.run(main()) == (True, True)
