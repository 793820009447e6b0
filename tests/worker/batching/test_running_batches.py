"""Batch handlers in a worker in this process, against a real cluster."""

import logging
import threading
from collections import Counter

import pytest

import raftsched
from raftsched import Outcome, State, WaitReason, Worker
from raftsched.cli.commands.worker import _row
from raftsched.local_cluster import LocalCluster
from tests.worker.batching import batch_handlers
from tests.worker.processes import pid_in
from tests.worker.scripted import until


def submit_all(client, task_type, items, **options):
    tasks = (raftsched.NewTask(task_type, item, **options) for item in items)
    return [task.id for task in client.submit_many(tasks)]


def finished(client, ids):
    while left := [each for each, state in client.states(ids).items() if not state.finished]:
        client.wait(left[-1], timeout=60)
    return list(map(client.get_many(ids).get, ids))


def outcomes(task):
    return [attempt.outcome for attempt in task.attempts]


def test_each_kind_of_handler_gives_each_item_its_own_ending(app):
    app.handlers.update(batch_handlers.app.handlers)
    with Worker(app, concurrency=1):
        for task_type in "on_thread", "on_loop", "isolated", "isolated_async", "exclusive":
            docs = [{"id": number} for number in range(5)]
            ids = submit_all(app.client, task_type, docs, exclusive=task_type == "exclusive")
            tasks = finished(app.client, ids)
            bad = tasks.pop(3)
            assert (bad.state, outcomes(bad)) == (State.FAILED, [Outcome.FAILED_PERMANENTLY])
            assert [task.result for task in tasks] == [[n, ids[n], 5] for n in (0, 1, 2, 4)]
            assert next(app.client.logs(ids[4])).text == "measured\n"


@pytest.mark.parametrize(("options", "count"), [({}, 5000), ({"concurrency": 1}, 1000)])
def test_a_backlog_makes_full_batches_without_waiting(app, options, count):
    sizes = []
    app.batch(500, 600, name="index")(lambda items: sizes.append(len(items)))
    submit_all(app.client, "index", range(count))
    with Worker(app, **options):
        until(lambda: sum(sizes) == count)
    assert set(sizes) == {500}


def test_one_item_that_raises_is_the_only_dead_letter_of_500(app):
    @app.batch(500, 0.05)
    def index(numbers: list[int]) -> None:
        assert 137 not in numbers

    ids = submit_all(app.client, "index", range(500), retry_delay=0.01)
    with Worker(app):
        states = [task.state for task in finished(app.client, ids)]
    assert states.pop(137) is State.FAILED
    assert set(states) == {State.SUCCEEDED}


def test_one_item_that_kills_its_process_is_the_only_dead_letter_of_500(app):
    app.handlers.update(batch_handlers.app.handlers)
    ids = submit_all(app.client, "crashing", range(500))
    with Worker(app, concurrency=1):
        tasks = finished(app.client, ids)
    assert "lost lease 3: the handler's process died" in tasks.pop(137).error
    assert {task.state for task in tasks} == {State.SUCCEEDED}


def test_tenants_are_not_mixed(app):
    calls, tenants = [], [app.settings.tenant, f"{app.settings.tenant}-b"]
    app.batch(4, 600, name="note")(lambda items: calls.append((raftsched.context().tenant, items)))
    with Worker(app, tenants=tenants):
        for tenant in tenants * 2:
            with raftsched.Client(app.settings.endpoints, tenant=tenant) as client:
                submit_all(client, "note", [[tenant]] * 2)
        until(lambda: len(calls) == 2)
    assert sorted(calls) == [(tenant, [[tenant]] * 4) for tenant in tenants]


def test_an_isolated_handler_learns_which_item_was_cancelled(app, tmp_path):
    app.handlers.update(batch_handlers.app.handlers)
    with Worker(app):
        for task_id in "first", "second":
            app.client.submit("heeding", str(tmp_path / "started"), id=task_id)
        pid_in(tmp_path / "started")
        app.client.cancel("first")
        assert app.client.wait("second", 60).result == [["first"], False]


def test_a_batch_shows_as_one_slot_and_a_gathering_item_says_what_it_waits_for(app):
    gate = threading.Event()
    app.batch(3, 600, name="note")(lambda items: [gate.wait(60)] * len(items))
    ids = submit_all(app.client, "note", range(4))
    with Worker(app, lease=1):
        until(lambda: app.client.explain(ids[3]).reason is WaitReason.BATCH)
        assert "for its batch to fill, for up to 600 s" in app.client.explain(ids[3]).message
        assert app.client.explain(ids[0]).reason is None
        [listed] = app.client.workers()
        gate.set()
    assert (listed.leased, listed.slots_taken, listed.batch_sizes) == (4, 1, {"note": 3})
    assert _row(listed)[3:7] == [["note[3]"], 16, 1, 4]
    assert Counter(app.client.states(ids).values()) == {State.SUCCEEDED: 3, State.QUEUED: 1}


def test_a_limit_that_keeps_batches_from_filling_is_named_at_the_start(app, caplog):
    app.batch(500, 10, name="index")(lambda items: None)
    app.client.set_queue("default", max_running=500)
    app.client.set_type("index", max_running=40)
    with caplog.at_level(logging.WARNING, "raftsched.worker.batching"), Worker(app):
        [warning] = until(lambda: [each for each in caplog.messages if "max_size" in each])
    assert "max_size of 500, because type index has a max_running of 40" in warning


def test_a_batch_that_was_gathering_runs_after_the_leader_has_restarted(tmp_path):
    calls = []
    with LocalCluster(tmp_path, nodes=1, partitions=1) as cluster:
        app, [node] = raftsched.App(cluster.endpoints), cluster.nodes
        app.batch(5, 600, name="note")(lambda items: calls.append(sorted(items)))
        with app.client, Worker(app, concurrency=1):
            ids = submit_all(app.client, "note", range(3))
            until(lambda: set(app.client.states(ids).values()) == {State.RUNNING})
            node.kill()
            node.start()
            ids += submit_all(app.client, "note", [3, 4])
            assert [outcomes(t) for t in finished(app.client, ids)] == [[Outcome.SUCCEEDED]] * 5
    assert calls == [[0, 1, 2, 3, 4]]
