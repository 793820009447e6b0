"""Handlers that wait for other tasks, in a test cluster."""

from concurrent.futures import CancelledError
from datetime import timedelta

import pytest

import raftsched
from raftsched import Outcome, State


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def cluster(app):
    with raftsched.testing.cluster(app) as cluster:
        yield cluster


@pytest.fixture(params=["def", "async def"])
def parent(request, app, cluster):
    child = app.task(name="child")(lambda n: 2 * n)

    def on_thread(n, delay=0):
        return app.client.wait(child.options(delay=delay).submit(n).id).result

    async def on_loop(n, delay=0):
        task = await child.options(delay=delay).submit_async(n)
        return (await cluster.async_client.wait(task.id)).result

    return app.task(name="parent")(on_thread if request.param == "def" else on_loop)


def test_fewer_parents_than_slots_get_their_results(cluster, parent):
    tasks = [parent.submit(n) for n in range(15)]
    cluster.advance()
    done = [cluster.client.get(task.id) for task in tasks]
    assert [(task.result, len(task.attempts)) for task in done] == [(2 * n, 1) for n in range(15)]


def test_sixteen_parents_are_a_deadlock(cluster, parent):
    for n in range(16):
        parent.submit(n)
    with pytest.raises(RuntimeError, match="deadlock: the handlers in all 16 of"):
        cluster.advance()


def test_a_higher_concurrency_takes_more_parents_than_one_stack_would(app):
    @app.task
    def count_down(n):
        return n and 1 + app.client.wait(count_down.submit(n - 1).id).result

    with raftsched.testing.cluster(app, concurrency=61) as cluster:
        assert cluster.client.wait(count_down.submit(60).id).result == 60


def test_a_parent_keeps_its_lease_through_a_long_wait(cluster, parent):
    task = cluster.client.wait(parent.submit(1, delay=240).id)
    assert (task.result, len(task.attempts)) == (2, 1)


def test_a_timeout_ends_a_wait(cluster, parent):
    task = parent.options(timeout=20, max_attempts=1).submit(1, delay=300)
    cluster.advance(timedelta(minutes=1))
    [attempt] = cluster.client.get(task.id).attempts
    assert attempt.outcome is Outcome.TIMED_OUT


def test_a_cancel_ends_a_wait(app, cluster):
    ended = []
    cancel = app.task(name="cancel")(lambda: app.client.cancel("waiter").id)

    @app.task
    def waiter():
        cancel.options(delay=5).submit()
        try:
            app.client.wait(app.client.submit("unserved").id)
        except CancelledError:
            ended.append(cluster.now)

    began = cluster.now
    waiter.options(id="waiter").submit()
    cluster.advance()
    assert cluster.client.get("waiter").state is State.CANCELLED
    assert ended == [began + timedelta(seconds=5)]


def test_a_handler_may_wait_for_a_broadcast(app, cluster):
    ping = app.task(name="ping", broadcast=True)(lambda: "pong")
    ask = app.task(name="ask")(lambda: app.client.wait(ping.submit().id).result)
    assert cluster.client.wait(ask.submit().id).result == ["pong"]


def test_handlers_that_wait_for_each_other_are_a_deadlock(app, cluster):
    wait_for = app.task(name="wait_for")(lambda other: app.client.wait(other).result)
    wait_for.options(id="a").submit("b")
    wait_for.options(id="b").submit("a")
    with pytest.raises(RuntimeError, match="deadlock: task b waits for task a"):
        cluster.advance()
