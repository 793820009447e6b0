"""A worker in this process, against a real cluster."""

import asyncio
import contextvars
import sys
import threading

import pytest

import raftsched
from raftsched import Outcome, State, Worker
from tests.worker.scripted import until


def outcomes(task):
    return [attempt.outcome for attempt in task.attempts]


def finished(app, task):
    return app.client.wait(task.id, timeout=60)


@pytest.fixture(params=["def", "async def"])
def register(request, app):
    def register(function, **options):
        async def awaitable(**arguments):
            return function(**arguments)

        return app.task(name="h", **options)(function if request.param == "def" else awaitable)

    return register


def test_a_herd_runs_each_task_once(app, register):
    seen = []
    handler = register(lambda n: seen.append(n))
    tasks = app.client.submit_many(handler.new_task(n=n) for n in range(3000))
    with Worker(app):
        until(lambda: len(seen) >= 3000)
    assert sorted(seen) == list(range(3000))
    stored = app.client.get_many([task.id for task in tasks]).values()
    assert [task.state for task in stored] == [State.SUCCEEDED] * 3000


def test_a_handler_that_exits_is_retried_by_the_same_runner(app, register):
    def exit_once():
        if raftsched.context().attempt == 1:
            sys.exit(3)
        return "second"

    handler = register(exit_once, retry_delay=0.01)
    with Worker(app, concurrency=1):
        task = finished(app, handler.submit())
    assert task.result == "second"
    assert task.attempts[0].error.startswith("SystemExit: 3")


def test_a_snooze_spends_no_attempt(app, register):
    attempts = []

    def snooze_once():
        attempts.append(raftsched.context().attempt)
        if len(attempts) == 1:
            raise raftsched.Snooze(0.01)

    handler = register(snooze_once, max_attempts=1)
    with Worker(app):
        assert finished(app, handler.submit()).state is State.SUCCEEDED
    assert attempts == [1, 1]


def test_context_variables_do_not_pass_from_task_to_task(app, register):
    user = contextvars.ContextVar("user", default=None)

    def swap(name):
        before = user.get()
        user.set(name)
        return before

    handler = register(swap)
    with Worker(app, concurrency=1):
        assert [finished(app, handler.submit(name=name)).result for name in "ab"] == [None, None]


def test_concurrency_bounds_threads_and_coroutines_together(app):
    running, counts, gate = set(), [], threading.Event()

    def enter():
        running.add(raftsched.context().task_id)
        counts.append(len(running))

    @app.task
    def on_thread():
        enter()
        gate.wait(60)
        running.remove(raftsched.context().task_id)

    @app.task
    async def on_loop():
        enter()
        await asyncio.to_thread(gate.wait, 60)
        running.remove(raftsched.context().task_id)

    tasks = [handler.submit() for _ in range(20) for handler in (on_thread, on_loop)]
    with Worker(app, concurrency=3):
        until(lambda: len(running) == 3)
        gate.set()
        assert all(finished(app, task).state is State.SUCCEEDED for task in tasks)
    assert max(counts) == 3


def test_a_cancel_wakes_a_handler_that_waits_for_it(app):
    started, told = [], []

    @app.task
    def on_thread():
        started.append(True)
        told.append(raftsched.context().wait_cancelled(60))

    @app.task
    async def on_loop():
        started.append(True)
        told.append(await raftsched.context().wait_cancelled_async(60))

    with Worker(app):
        tasks = [on_thread.submit(), on_loop.submit()]
        until(lambda: len(started) == 2)
        for task in tasks:
            app.client.cancel(task.id)
    assert told == [True, True]
    assert {finished(app, task).state for task in tasks} == {State.CANCELLED}


def test_a_coroutine_that_outruns_its_timeout_is_told_and_then_cancelled(app):
    told_first = []

    @app.task(timeout=0.05, cancel_grace=0.05, max_attempts=2, retry_delay=0.01)
    async def endless():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            told_first.append(raftsched.context().cancelled)
            raise

    with Worker(app, concurrency=1):
        task = finished(app, endless.submit())
    assert (task.state, outcomes(task)) == (State.FAILED, [Outcome.TIMED_OUT] * 2)
    assert told_first == [True, True]


def test_an_exclusive_task_outlasts_its_lease_while_it_is_renewed(app):
    @app.task(exclusive=True)
    def patient():
        return raftsched.context().wait_cancelled(3)

    with Worker(app, lease=2):
        task = finished(app, patient.submit())
    assert (task.result, outcomes(task)) == (False, [Outcome.SUCCEEDED])


def test_a_worker_takes_only_its_queues(app):
    handler = app.task(name="h")(lambda: None)
    elsewhere = handler.options(queue="elsewhere").submit()
    with Worker(app, queues=["here"]):
        assert finished(app, handler.options(queue="here").submit()).state is State.SUCCEEDED
    assert app.client.get(elsewhere.id).attempts == []
