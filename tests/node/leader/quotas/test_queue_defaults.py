"""An option comes from the call, else the decorator, else the queue, else the table."""

from datetime import timedelta

import pytest

import raftsched
from tests.gateway.rig import on_cluster, seconds

MINUTE = timedelta(minutes=1)
HOUR = timedelta(hours=1)


def options(client, task, *names):
    stored = client.get(task if isinstance(task, str) else task.id).options
    return [stored[name] for name in names]


def test_the_nearest_source_of_each_option_wins(app, client):
    @app.task(queue="email", max_attempts=2, timeout=2 * MINUTE)
    def send():
        pass

    client.set_queue("email", max_attempts=3, timeout=MINUTE, retention=HOUR, backoff="fixed")
    names = "max_attempts", "timeout", "retention", "backoff", "retry_jitter"
    task = send.options(max_attempts=9).submit()
    assert options(client, task, *names) == [9, 2 * MINUTE, HOUR, "fixed", 0.1]
    assert options(client, client.submit("job"), "max_attempts", "timeout") == [4, HOUR]
    # A value that is also the table's is still the caller's own.
    assert options(client, client.submit("job", queue="email", timeout=HOUR), "timeout") == [HOUR]


@pytest.mark.parametrize(
    ("queue", "call", "expected"),
    [
        ({"retry_delay": 7200}, {}, [7200, 7200]),
        ({"max_retry_delay": 0.5}, {}, [0.5, 0.5]),
        ({"retry_delay": 60}, {"max_retry_delay": 30}, [30, 30]),
        ({"max_retry_delay": 30}, {"retry_delay": 60}, [60, 60]),
        ({"retry_delay": 5}, {"max_retry_delay": 30}, [5, 30]),
    ],
)
def test_a_first_wait_and_a_cap_from_different_sources_never_cross(client, queue, call, expected):
    client.set_queue("default", **queue)
    waits = options(client, client.submit("job", **call), "retry_delay", "max_retry_delay")
    assert [wait.total_seconds() for wait in waits] == expected


def test_a_submission_is_still_a_repeat_after_the_defaults_have_changed(client):
    client.set_queue("default", max_attempts=2, jitter=MINUTE)
    first = client.submit("job", id="a", delay=HOUR)
    for changed in ({"max_attempts": 7, "jitter": HOUR}, {"max_attempts": None, "jitter": None}):
        client.set_queue("default", **changed)
        again = client.submit("job", id="a", delay=HOUR)
        assert (again.created, again.scheduled_time) == (False, first.scheduled_time)
    assert options(client, "a", "max_attempts") == [2]
    with pytest.raises(raftsched.AlreadyExists):
        client.submit("job", id="a", delay=HOUR, max_attempts=4)


@on_cluster()
async def test_a_replacement_is_still_a_repeat_after_the_defaults_have_changed(rig):
    task = {"id": "a", "type": "job", "replace": True, "delay": seconds(60)}
    await rig.submit("a")
    for attempts, machine in enumerate(rig.machines, 5):
        await rig.call("UpdateQueueSettings", name="default", settings={"max_attempts": attempts})
        stored = (await rig.call("SubmitTask", machine, task=task, request_id="once")).task
        assert (stored.generation, stored.options.max_attempts) == (2, 5)


def test_a_task_is_exact_unless_it_or_its_queue_asks_for_jitter(cluster, client):
    due = cluster.now + HOUR
    client.set_queue("spread", jitter=MINUTE)

    def lateness(prefix, **options):
        tasks = (raftsched.NewTask("job", id=f"{prefix}{n}", at=due, **options) for n in range(50))
        return sorted((t.scheduled_time - due).total_seconds() for t in client.submit_many(tasks))

    spread = lateness("a", queue="spread")
    assert 0 <= spread[0] < 10 and 50 < spread[-1] < 60
    assert set(lateness("b") + lateness("c", queue="spread", jitter=0)) == {0}
    assert 0 < lateness("d", queue="spread", jitter=2)[-1] < 2
    assert 0 < lateness("e", queue="spread", expires=due + timedelta(seconds=10))[-1] < 5


def test_each_run_of_a_schedule_takes_the_defaults_of_its_own_time(cluster, client):
    client.put_schedule("s", "job", every=MINUTE, jitter=0, timeout=5)
    for attempts in (None, 7, None):
        client.set_queue("default", max_attempts=attempts, timeout=9)
        cluster.advance(MINUTE)
    runs = [run.task.options for run in client.schedule_runs("s")]
    assert [(run["max_attempts"], run["timeout"].seconds) for run in runs] == [
        (4, 5),
        (7, 5),
        (4, 5),
    ]
    client.set_queue("default", max_attempts=8)
    assert options(client, client.trigger_schedule("s"), "max_attempts") == [8]
    schedule = client.get_schedule("s")
    assert (schedule.version, schedule.definition.options["max_attempts"]) == (1, None)


def test_a_run_that_waited_its_turn_has_the_defaults_too(client):
    client.set_queue("default", max_attempts=7)
    client.put_schedule("s", "unserved", every=HOUR, overlap="queue")
    first, second = client.trigger_schedule("s"), client.trigger_schedule("s")
    client.cancel(first)
    assert (client.get(second).state, options(client, second, "max_attempts")) == ("QUEUED", [7])


def test_a_schedule_without_jitter_of_its_own_takes_the_queues(cluster, client):
    def jitters():
        return {s.name: s.next_run_time - s.next_tick_time for s in client.schedules()}

    client.set_queue("default", jitter=0)
    client.put_schedule("inherits", "job", cron="0 * * * *")
    client.put_schedule("own", "job", cron="0 * * * *", jitter=10)
    before = jitters()
    assert before["inherits"] == timedelta(0) < before["own"]
    client.set_queue("default", jitter=50 * MINUTE)
    cluster.advance(HOUR + MINUTE)
    assert jitters()["own"] == before["own"]
    assert timedelta(seconds=30) < jitters()["inherits"] < 50 * MINUTE
    cluster.advance(3 * HOUR - 2 * MINUTE)
    assert [run.task.state for run in client.schedule_runs("inherits")] == ["SUCCEEDED"] * 3
