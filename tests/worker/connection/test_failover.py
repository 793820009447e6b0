"""A worker whose node fails, in a real cluster of three."""

import signal
import threading

import pytest

import raftsched
from raftsched import Outcome, Worker
from raftsched.local_cluster import LocalCluster
from tests.worker.scripted import until


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_nothing_is_rerun_or_stranded_when_the_workers_node_fails(tmp_path, fault):
    seen, gate = [], threading.Event()
    with LocalCluster(tmp_path, nodes=3) as cluster:
        app = raftsched.App(cluster.endpoints)

        @app.task
        def record(n):
            seen.append(n)
            if n >= 1000:
                gate.wait(60)

        with app.client, Worker(app):
            [listed] = until(app.client.workers)
            [victim] = [node for node in cluster.nodes if node.address == listed.node]
            tasks = app.client.submit_many(record.new_task(n=n) for n in range(3000))
            until(lambda: any(n >= 1000 for n in seen))
            victim.process.send_signal(fault)
            gate.set()
            try:
                until(lambda: len(seen) >= 3000)
            finally:
                victim.kill()
        with raftsched.Client(cluster.endpoints) as client:
            stored = client.get_many([task.id for task in tasks]).values()
    assert sorted(seen) == list(range(3000))
    assert {attempt.outcome for task in stored for attempt in task.attempts} <= {
        Outcome.SUCCEEDED,
        Outcome.RELEASED,
    }
    assert [task.state for task in stored] == [raftsched.State.SUCCEEDED] * 3000
