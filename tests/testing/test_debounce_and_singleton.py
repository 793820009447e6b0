"""`max_delay` and `singleton`, from the SDK down to the log."""

import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched import NewTask, State
from raftsched.core.limits import quota_costs
from raftsched.core.tasks.commands import Operation, OutboxRow, SubmitOutcome
from raftsched.core.tasks.records import Outcome
from raftsched.core.tasks.records import State as Stored
from raftsched.limits import SECOND_US
from tests.core.rig import START_US, Partition, submission
from tests.gateway.rig import on_cluster, seconds

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def sync(app, ran):
    @app.task(name="sync", max_attempts=1)
    def sync(value):
        ran.append(((raftsched.context().scheduled_time - START).total_seconds(), value))
        if value == "bad":
            raise RuntimeError("down")

    return sync


@pytest.fixture
def cluster(app, sync):
    with raftsched.testing.cluster(app, start=START) as cluster:
        yield cluster


def command(request_id, payload=b"", due_us=0, retention_us=3600 * SECOND_US, **fields):
    submit = submission(request_id, "t", payload, due_us, retention_us=retention_us)
    for name, value in fields.items():
        setattr(submit.tasks[0], name, value)
    return submit


def send(partition, *arguments, **fields):
    return partition.apply(command(*arguments, **fields))[0][0]


def debounce(partition, request_id, **fields):
    bound = {"replace": True, "max_delay_us": 8 * SECOND_US}
    return send(partition, request_id, request_id.encode(), -5 * SECOND_US, **bound, **fields)


def test_a_burst_that_never_pauses_runs_once_in_each_max_delay(cluster, sync, ran):
    for value in range(35):
        sync.options(id="s", replace=True, delay=5, max_delay=59).submit(value)
        cluster.advance(4)
    cluster.advance(100)
    assert ran == [(59, 14), (119, 29), (141, 34)]


def test_max_delay_bounds_an_instant_and_a_jitter_too(cluster, sync):
    later = {"at": START + timedelta(days=1), "jitter": 3600}
    task = sync.options(id="s", replace=True, max_delay=60, **later).submit(1)
    assert task.scheduled_time == START + timedelta(seconds=60)
    assert (
        sync.options(id="s", replace=True, max_delay=0, delay=9).submit(1).scheduled_time == START
    )


def test_the_count_starts_at_a_waiting_task_that_had_no_max_delay(cluster, sync, ran):
    sync.options(id="s", delay=100).submit("first")
    cluster.advance(50)
    sync.options(id="s", replace=True, delay=100, max_delay=60).submit("second")
    cluster.advance(200)
    assert ran == [(60, "second")]


def test_purging_after_a_failed_debounce_leaves_one_task_with_the_newest_payload(
    cluster, sync, ran
):
    debounced = sync.options(id="s", replace=True, delay=3600, max_delay=7200)
    debounced.submit("bad")
    cluster.advance(10_000)
    assert cluster.client.get("s").state is State.FAILED
    assert debounced.submit("second").state is State.SCHEDULED
    with pytest.raises(raftsched.BatchError, match="it is SCHEDULED"):
        cluster.client.purge_dead_letters(["s"])
    debounced.submit("third")
    assert [(task.id, task.state) for task in cluster.client.list()] == [("s", State.SCHEDULED)]
    cluster.advance(10_000)
    assert ran == [(3600, "bad"), (13_600, "third")]


def test_submissions_behind_a_running_task_have_a_count_of_their_own():
    partition = Partition()
    debounce(partition, "a")
    partition.advance(6 * SECOND_US)
    [token] = partition.lease()
    for name in "bcd":
        debounce(partition, name)
        partition.advance(2 * SECOND_US)
    assert partition.lease() == []
    partition.report(token, Outcome.SUCCEEDED)
    assert debounce(partition, "e").due_us == START_US + (6 + 8) * SECOND_US
    assert partition.record().payload == b"e"


def test_a_repeat_of_a_debounce_neither_moves_it_nor_undoes_a_later_one():
    partition = Partition()
    debounce(partition, "a")
    partition.advance(SECOND_US)
    debounce(partition, "b")
    partition.advance(SECOND_US)
    assert debounce(partition, "a").due_us == START_US + 6 * SECOND_US
    assert partition.record().payload == b"b"


def test_max_delay_counts_from_when_an_outbox_row_was_written():
    partition = Partition()
    debounce(partition, "a", outbox_row=OutboxRow("1", "", 7 * SECOND_US))
    last = debounce(partition, "b", outbox_row=OutboxRow("2", "1", 0))
    assert last.due_us == START_US + SECOND_US


def test_a_singleton_joins_an_unfinished_task_and_follows_a_finished_one(cluster, sync, ran):
    assert sync.options(id="s", singleton=True, delay=5).submit("bad").created
    joined = sync.options(id="s", singleton=True, queue="other").submit("ignored")
    assert (joined.created, joined.payload, joined.queue) == (False, {"value": "bad"}, "default")
    cluster.advance(10)
    for value in "after a dead letter", "after a success":
        assert sync.options(id="s", singleton=True).submit(value).created
        cluster.advance(1)
    assert ran == [(5, "bad"), (10, "after a dead letter"), (11, "after a success")]


def test_submit_many_keeps_the_first_singleton_and_the_last_debounce(cluster, sync, ran):
    once = [NewTask(sync, {"value": each}, id="s", singleton=True) for each in "aab"]
    burst = [
        NewTask(sync, {"value": each}, id="d", replace=True, delay=9, max_delay=3) for each in "xy"
    ]
    tasks = cluster.client.submit_many(once + burst)
    assert [task.created for task in tasks] == [True, False, False, True, True]
    assert tasks[0].payload == {"value": "a"}
    with pytest.raises(raftsched.FailedPrecondition, match="joined"):
        _ = tasks[2].payload
    cluster.advance(10)
    assert ran == [(0, "a"), (3, "y")]


def test_singletons_and_debounces_pass_through_an_outbox(cluster, sync, ran, tmp_path):
    connection = sqlite3.connect(tmp_path / "shop.db")
    raftsched.outbox.create_table(connection)
    for value in "ab":
        sync.options(id="s", singleton=True).submit_in(connection, value)
        sync.options(id="d", replace=True, delay=7200, max_delay=600).submit_in(connection, value)
    connection.commit()
    connection.close()
    relay = raftsched.outbox.Relay(f"sqlite:///{tmp_path}/shop.db", cluster.client)
    assert relay.run_once() == 4
    cluster.advance(600)
    assert [value for _, value in ran] == ["a", "b"]


@pytest.mark.parametrize("retention_s", [0, 3600])
@pytest.mark.parametrize("row", [None, "row"])
def test_a_repeated_call_does_not_start_a_singleton_that_has_finished(retention_s, row):
    partition = Partition()

    def call(name):
        fields = {"retention_us": retention_s * SECOND_US, "singleton": True}
        return send(partition, name, outbox_row=row and OutboxRow(name, "", 0), **fields)

    answers = [SubmitOutcome(created, Stored.QUEUED, START_US) for created in (True, False)]
    assert [call("starts"), call("joins")] == answers
    partition.run(Outcome.SUCCEEDED)
    partition.advance(SECOND_US)
    assert [call("starts"), call("joins")] == answers
    assert partition.lease() == []
    assert call("another").created
    assert len(partition.lease()) == 1


def test_a_singleton_joins_a_running_or_paused_task_and_leaves_it_as_it_is():
    partition = Partition()
    partition.submit()
    partition.change(Operation.PAUSE)
    assert send(partition, "a", b"x", singleton=True).state is Stored.PAUSED
    partition.change(Operation.RESUME)
    partition.lease()
    before = partition.record()
    assert send(partition, "b", b"x", singleton=True).state is Stored.RUNNING
    assert partition.record() == before


def test_only_a_singleton_that_starts_a_task_counts_against_quotas():
    partition = Partition()

    def pending(request_id):
        [cost] = quota_costs.of_submit(partition.store, command(request_id, singleton=True))
        return cost and cost.pending

    assert pending("a") == 1
    send(partition, "a", singleton=True)
    assert pending("b") is None
    partition.run(Outcome.SUCCEEDED)
    assert (pending("a"), pending("b")) == (None, 1)


MISUSES = [
    ({"singleton": True, "id": None}, "singleton needs an id"),
    ({"replace": True, "max_delay": 1, "id": None}, "max_delay needs an id"),
    ({"singleton": True, "replace": True}, "exclude each other"),
    ({"max_delay": 1}, "needs replace"),
    ({"replace": True, "max_delay": -1}, "max_delay must"),
    ({"singleton": True, "depends_on": ["other"]}, "does not go with"),
]


def test_the_sdk_names_a_misuse(cluster):
    for options, message in [*MISUSES, ({"singleton": True, "shards": 2}, "does not go with")]:
        with pytest.raises(raftsched.InvalidArgument, match=message):
            cluster.client.submit("sync", **{"id": "s", **options})


@on_cluster(nodes=1, partitions=1)
async def test_the_gateway_names_a_misuse(rig):
    sharded = {"singleton": True, "options": {"shards": 2}}
    for options, message in [*MISUSES, (sharded, "does not go with")]:
        fields = {"id": "s", **options}
        if "max_delay" in fields:
            fields["max_delay"] = seconds(fields["max_delay"])
        with pytest.raises(raftsched.InvalidArgument, match=message):
            await rig.submit(**fields)


def test_both_wait_for_format_2(cluster, monkeypatch):
    formats = type(cluster._machine.node.peers.formats)
    monkeypatch.setattr(formats, "in_use", property(lambda _: 1, lambda *_: None), raising=False)
    for options in {"singleton": True}, {"replace": True, "max_delay": 1}:
        with pytest.raises(raftsched.FailedPrecondition, match="needs format 2"):
            cluster.client.submit("sync", id="s", **options)
