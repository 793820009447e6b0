"""Starting and joining children on the test cluster."""

import pytest

import raftsched
from raftsched import State, context
from tests.worker.durable.rig import DAY, RECEIPT, Receipt, deploy, end_of


@pytest.fixture
def ship(app, ran):
    @app.task(queue="warehouse", max_attempts=1)
    def ship(box: int) -> Receipt:
        ran.append(box)
        if box < 0:
            raise ValueError(f"no box {box}")
        return RECEIPT

    return ship


def test_children_are_made_once_and_joined_without_a_slot(app, ship, ran):
    hooked = []
    app.on_submit(lambda task: hooked.append(task.type))

    @app.task
    def job():
        ctx = context()
        children = [ctx.start(ship.options(delay=9 - box).new_task(box)) for box in range(3)]
        children.append(ctx.start(raftsched.NewTask("ship", {"box": 3}, key="c7")))
        assert ctx.join(children) == [RECEIPT] * 4 and ctx.join([]) == ctx.start_many([]) == []
        ctx.sleep(1)
        assert ctx.join(children[:1] * 2) == [RECEIPT] * 2
        return [child.id for child in children]

    with raftsched.testing.cluster(app, concurrency=1) as cluster:
        child_ids = end_of(cluster, job, DAY).result
        assert [cluster.client.get(each).payload["box"] for each in child_ids] == [0, 1, 2, 3]
        assert [task.id for task in cluster.submitted(ship)] == child_ids
    assert ran == [3, 2, 1, 0] and hooked == ["job"] + ["ship"] * 4


def test_join_raises_the_first_failure_or_returns_them(app, cluster, ship):
    @app.task
    def job():
        children = context().start_many(ship.new_task(box) for box in (1, -2, -3))
        children.append(context().start(ship.options(id="late", delay=DAY).new_task(4)))
        results = context().join(children, return_exceptions=True)
        kinds = [Receipt, raftsched.TaskFailed, raftsched.TaskFailed, raftsched.TaskCancelled]
        assert list(map(type, results)) == kinds and results[2].task.id == children[2].id
        context().join(children)

    task = end_of(cluster, job, 60)
    cluster.client.cancel("late")
    task = cluster.client.wait(task.id, 60)
    assert "TaskFailed" in task.error and "ValueError: no box -2" in task.error
    assert task.attempts[-1].outcome is raftsched.Outcome.FAILED_PERMANENTLY


def test_a_child_whose_id_is_taken_is_refused_on_every_replay(app, cluster, ship, ran):
    @app.task
    def job(box: int):
        try:
            return len(context().join([context().start(ship.options(id="one").new_task(box))]))
        except raftsched.AlreadyExists:
            context().sleep(1)
            return "taken"

    assert [job.wait(job.submit(box), 60) for box in (1, 2)] == [1, "taken"]
    assert ran == [1]


def test_a_child_that_would_wait_behind_its_parent_is_refused_with_that_cause(app, cluster, ship):
    @app.task(queue="warehouse")
    def job():
        with pytest.raises(raftsched.FailedPrecondition, match="ordered queue") as refused:
            context().start(ship.options(key="c7").new_task(1))
        context().sleep(1)
        return refused.value.reason

    cluster.client.set_queue("warehouse", ordered=True)
    assert job.wait(job.options(key="c7").submit(), 60) == "DEADLOCK"


def test_a_deploy_may_add_a_child_to_a_join(app, cluster, ship, ran):
    def release(count):
        def job():
            tasks = [ship.options(delay=DAY).new_task(box) for box in range(count)]
            return len(context().join(context().start_many(tasks)))

        return job

    task = end_of(cluster, app.task(release(2)), 60)
    deploy(app, "job", release(3))
    assert cluster.client.wait(task.id, 3 * DAY).result == 3
    assert sorted(ran) == [0, 1, 2]


def test_a_sharded_child_gives_a_list(app, cluster):
    @app.task(shards=2)
    def part() -> int:
        return context().shard_index

    job = app.task(name="job")(lambda: context().join([context().start(part.new_task())]))
    assert end_of(cluster, job, 60).result == [[0, 1]]


def test_ten_thousand_children_take_few_calls_and_one_replay(app, cluster, monkeypatch):
    runs = []

    @app.task
    def job():
        runs.append(1)
        tasks = (raftsched.NewTask("unserved", expires=cluster.now) for _ in range(10_000))
        return len(context().join(context().start_many(tasks), return_exceptions=True))

    methods, call = [], cluster.call
    monkeypatch.setattr(cluster, "call", lambda m, r: methods.append(m) or call(m, r))
    task = cluster.client.wait(job.submit().id, DAY)
    assert (task.state, task.result) == (State.SUCCEEDED, 10_000)
    assert len(runs) <= 2 and sum("Journal" in each for each in methods) < 40
