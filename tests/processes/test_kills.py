"""SIGKILL of real processes, judged by what the handlers wrote down."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest

import raftsched
from examples.demo import EPOCH
from examples.journal import now_us, read_runs, record
from examples.tally import Tally
from raftsched import Outcome, State
from raftsched.limits import SECOND_US
from tests.processes import handlers
from tests.processes.rig import until, worker

APP = "tests.processes.handlers:app"


@pytest.fixture
def journal(tmp_path):
    (path := tmp_path / "journal").touch()
    return path


@contextmanager
def submitting(cluster, journal):
    """Submit through the block. Yields the due times of what is acknowledged, as it grows."""
    acknowledged_us, stop = {}, threading.Event()

    def keep_submitting():
        with raftsched.Client(cluster.endpoints, tenant="default", timeout=60) as client:
            while not stop.wait(0.01):
                first, first_us = len(acknowledged_us), now_us() + SECOND_US // 5
                due_us = {f"t{first + n}": first_us + n * SECOND_US // 5 for n in range(5)}
                client.submit_many(
                    record.options(id=id, at=EPOCH + timedelta(microseconds=at_us)).new_task(
                        str(journal)
                    )
                    for id, at_us in due_us.items()
                )
                acknowledged_us.update(due_us)

    with ThreadPoolExecutor(1) as pool:
        submitter = pool.submit(keep_submitting)
        try:
            yield acknowledged_us
        finally:
            stop.set()
        submitter.result()


def wait_for_more(acknowledged):
    before = len(acknowledged)
    until(lambda: len(acknowledged) > before + 100)


def all_succeeded(client, ids):
    return client.states(ids) == dict.fromkeys(ids, State.SUCCEEDED)


def assert_each_ran_once_and_not_early(client, due_us, journal):
    until(lambda: all_succeeded(client, due_us))
    tally = Tally.of(due_us, read_runs(journal))
    assert (tally.lost, tally.early, tally.repeated) == (0, 0, 0)


def test_killing_a_leader_loses_nothing_and_it_comes_back_identical(cluster, client, journal):
    with worker(cluster, APP):
        with submitting(cluster, journal) as due_us:
            until(lambda: len(read_runs(journal)) > 50)
            victim = cluster.busiest_leader()
            victim.kill()
            wait_for_more(due_us)
        assert_each_ran_once_and_not_early(client, due_us, journal)
    assert not client.verify_cluster().consistent
    victim.start()
    until(lambda: [node.leaders for node in client.cluster_status().nodes] == [2, 2, 2])
    assert client.verify_cluster().consistent


def test_killing_every_node_loses_nothing(cluster, client, journal):
    with worker(cluster, APP):
        with submitting(cluster, journal) as due_us:
            until(lambda: len(read_runs(journal)) > 50)
            for node in cluster.nodes:
                node.process.kill()
            for node in cluster.nodes:
                node.kill()
            cluster.start()
            wait_for_more(due_us)
        assert_each_ran_once_and_not_early(client, due_us, journal)
    assert client.verify_cluster().consistent


def test_a_killed_workers_tasks_run_again_with_higher_tokens(cluster, client, journal):
    ids = [f"t{n}" for n in range(3)]
    task = handlers.hang_the_first_time
    client.submit_many(task.options(id=id).new_task(str(journal)) for id in ids)
    with worker(cluster, APP, "--lease", "1s"):
        until(lambda: len(read_runs(journal)) == len(ids))
    with worker(cluster, APP):
        until(lambda: all_succeeded(client, ids))
    for id in ids:
        lost, accepted = client.get(id).attempts
        assert (lost.outcome, accepted.outcome) == (Outcome.LEASE_LOST, Outcome.SUCCEEDED)
        tokens = [run.fencing_token for run in read_runs(journal) if run.task_id == id]
        assert tokens == [lost.fencing_token, accepted.fencing_token]
        assert tokens[0] < tokens[1]


def test_a_task_that_kills_workers_is_dead_lettered_and_takes_no_other_with_it(cluster, client):
    ids = [f"t{n}" for n in range(100)]
    tasks = [handlers.healthy.options(id=id).new_task() for id in ids]
    tasks.insert(10, handlers.poison.options(id="poison", max_lost_leases=3).new_task())
    client.submit_many(tasks)
    with worker(cluster, APP, "--processes", "2", "--lease", "1s"):
        poison = client.wait("poison", timeout=90)
        until(lambda: all_succeeded(client, ids))
    assert [attempt.outcome for attempt in poison.attempts] == [Outcome.LEASE_LOST] * 3
    assert [task.id for task in client.dead_letters()] == ["poison"]
    bystanders = client.get_many(ids).values()
    assert any(task.attempts[0].outcome is Outcome.LEASE_LOST for task in bystanders)
