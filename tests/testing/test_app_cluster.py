import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched import State

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def app():
    return raftsched.App()


def test_a_task_runs_when_its_time_comes_and_not_before(app):
    @app.task(name="remind", queue="email")
    def remind(user_id):
        return [user_id, raftsched.context().scheduled_time.isoformat()]

    with raftsched.testing.cluster(app, start=START) as cluster:
        task = remind.options(delay=timedelta(days=30)).submit(user_id=7)
        cluster.advance(timedelta(days=30, milliseconds=-1))
        assert cluster.client.get(task.id).state is State.SCHEDULED
        cluster.advance(timedelta(milliseconds=1))
        assert cluster.client.get(task.id).result == [7, "2030-01-31T00:00:00+00:00"]


def test_retries_come_at_their_own_times_within_one_advance(app):
    times = []

    @app.task(retry_jitter=0)
    def flaky():
        times.append((cluster.now - START).total_seconds())
        raise RuntimeError("down")

    with raftsched.testing.cluster(app, start=START) as cluster:
        task = flaky.submit()
        cluster.advance(timedelta(days=365))
        assert times == [0, 1, 3, 7]
        assert cluster.client.get(task.id).state is State.FAILED


def test_a_handler_may_submit_more_work(app):
    seen = []

    @app.task
    async def count_down(n):
        seen.append(n)
        if n:
            await count_down.options(delay=timedelta(hours=1)).submit_async(n - 1)

    with raftsched.testing.cluster(app) as cluster:
        count_down.submit(3)
        cluster.advance(timedelta(hours=2))
    assert seen == [3, 2, 1]


def test_waiting_lets_time_pass_until_the_task_is_done(app):
    @app.task
    def answer():
        return 42

    with raftsched.testing.cluster(app, start=START) as cluster:
        task = answer.options(delay=20).submit()
        with pytest.raises(TimeoutError):
            cluster.client.wait(task.id, timeout=5)
        assert cluster.client.wait(task.id, timeout=30).result == 42
        assert cluster.now == START + timedelta(seconds=20)


def test_history_is_swept_after_thirty_days(app):
    @app.task
    def nothing():
        pass

    with raftsched.testing.cluster(app) as cluster:
        task = nothing.submit()
        cluster.advance(timedelta(days=29, hours=23))
        assert cluster.client.get(task.id).state is State.SUCCEEDED
        cluster.advance(timedelta(hours=1))
        with pytest.raises(raftsched.NotFound):
            cluster.client.get(task.id)


def test_it_works_inside_a_running_event_loop(app):
    @app.task
    async def double(n):
        return 2 * n

    async def main():
        with raftsched.testing.cluster(app) as cluster:
            task = await double.submit_async(21)
            cluster.advance()
            return (await cluster.async_client.get(task.id)).result

    assert asyncio.run(main()) == 42


@pytest.mark.parametrize("limit", ["rate", "key_rate"])
def test_tasks_under_a_rate_run_at_their_own_times_within_one_advance(app, limit):
    minutes = []

    @app.task(name="send")
    def send():
        minutes.append((cluster.now - START) / timedelta(minutes=1))

    with raftsched.testing.cluster(app, start=START) as cluster:
        cluster.client.set_queue("default", **{limit: "1/m"})
        for _ in range(4):
            send.options(key="customer").submit()
        cluster.advance(timedelta(days=1))
    assert minutes == pytest.approx([0, 1, 2, 3], abs=0.01)
