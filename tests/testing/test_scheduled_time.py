"""The times that a handler is told."""

from datetime import UTC, datetime, timedelta

import pytest

import raftsched

START = datetime(2030, 3, 20, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def cluster(app):
    with raftsched.testing.cluster(app, start=START) as cluster:
        yield cluster


@pytest.fixture
def seen(app):
    """The contexts of a handler that snoozes once, and then always fails."""
    contexts = []

    @app.task(name="job", max_attempts=2, retry_delay=60, retry_jitter=0)
    def job():
        contexts.append(raftsched.context())
        raise raftsched.Snooze(60) if len(contexts) == 1 else OSError("down")

    return contexts


def test_it_is_kept_through_snooze_retry_and_replay(cluster, seen):
    at = START - timedelta(days=18)
    task = cluster.client.submit("job", at=at, max_attempts=2, retry_delay=60, retry_jitter=0)
    cluster.advance(HOUR)
    cluster.client.replay_dead_letters([task.id])
    cluster.advance(HOUR)
    assert [(each.scheduled_time, each.tick) for each in seen] == [(at, None)] * 5
    minutes = [(each.due_time - START) / timedelta(minutes=1) for each in seen[1:]]
    assert minutes == pytest.approx([1, 2, 60, 61], abs=0.01)


def test_a_reschedule_moves_it_only_before_the_first_attempt(cluster, seen):
    task = cluster.client.submit("job", delay=5, max_attempts=1)
    cluster.client.reschedule(task.id, at=START + HOUR)
    cluster.advance(HOUR)
    cluster.client.reschedule(task.id, at=START + 2 * HOUR)
    cluster.advance(HOUR)
    assert [each.scheduled_time for each in seen] == [START + HOUR] * 2


def test_a_task_that_was_cancelled_before_it_started_keeps_it_too(cluster, seen):
    task = cluster.client.submit("job", at=START + HOUR, shards=2, max_attempts=1)
    cluster.client.cancel(task.id)
    cluster.advance(2 * HOUR)
    cluster.client.retry(task.id)
    cluster.advance(HOUR)
    assert [each.scheduled_time for each in seen] == [START + HOUR] * 3


def test_a_replacement_has_its_own(cluster, seen):
    cluster.client.submit("job", id="t", max_attempts=1)
    cluster.advance(HOUR)
    cluster.client.submit("job", id="t", max_attempts=1, replace=True)
    cluster.advance()
    assert [each.scheduled_time for each in seen] == [START, START, START + HOUR]


def test_a_backfill_that_is_retried_keeps_its_day(cluster, seen):
    day = datetime(2030, 3, 2, tzinfo=UTC)
    cluster.client.put_schedule("daily", "job", cron="@daily", max_attempts=2)
    cluster.client.backfill_schedule("daily", start=day, end=day + HOUR)
    cluster.advance(HOUR)
    assert [(each.scheduled_time, each.tick) for each in seen] == [(day, day)] * 3


@pytest.mark.parametrize("target", [{"workflow": "flow"}, {"type": "job", "shards": 2}])
def test_the_steps_and_shards_of_a_backfill_are_for_its_day(cluster, seen, target):
    day = datetime(2030, 3, 2, tzinfo=UTC)
    later = raftsched.Step("later", "job", depends_on="job", rule="all_done", delay=60, shards=2)
    cluster.client.put_workflow("flow", [raftsched.Step("job"), later])
    cluster.client.put_schedule("daily", cron="@daily", **target)
    cluster.client.backfill_schedule("daily", start=day, end=day + HOUR)
    cluster.advance(HOUR)
    before = len(seen)
    assert cluster.client.replay_dead_letters([task.id for task in cluster.client.dead_letters()])
    cluster.advance(HOUR)
    assert len(seen) > before
    assert {(each.scheduled_time, each.tick) for each in seen} == {(day, day)}


def test_the_tick_has_no_jitter_and_reaches_steps_and_shards(app, cluster):
    seen = []
    app.task(name="job")(lambda: seen.append(raftsched.context()))
    cluster.client.put_workflow(
        "flow", [raftsched.Step("job"), raftsched.Step("wide", "job", shards=2)]
    )
    timing = {"cron": "0 1 * * *", "jitter": 600}
    cluster.client.put_schedule("plain", "job", **timing)
    cluster.client.put_schedule("sharded", "job", shards=2, **timing)
    cluster.client.put_schedule("run", workflow="flow", **timing)
    cluster.advance(2 * HOUR)
    assert [each.tick for each in seen] == [START + HOUR] * 6
    assert all(each.scheduled_time > each.tick for each in seen)
