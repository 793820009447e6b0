"""docs/operations.md, from top to bottom, while tasks are submitted and run."""

import itertools
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import raftsched
from tests.docs.runbook import Runbook
from tests.processes.rig import RAFTCTL, python, until

app = raftsched.App()


@app.task(name="note")
def note() -> None:
    pass


@contextmanager
def load(endpoints):
    """Every task that was acknowledged must have succeeded by the end, at its first attempt."""
    done = threading.Event()

    def submit():
        for number in itertools.count():
            client.submit("note", id=f"load{number}", queue="load", delay=0.2)
            if done.wait(0.1):
                return number + 1
        return None

    command = ["worker", "run", f"{__name__}:app", "--queue", "load", "--endpoints", endpoints]
    with (
        raftsched.Client(endpoints, timeout=60) as client,
        python(*RAFTCTL, *command, output=None),
        ThreadPoolExecutor(1) as threads,
    ):
        submitting = threads.submit(submit)
        try:
            yield client
        finally:
            done.set()
        ids = [f"load{number}" for number in range(submitting.result())]
        until(lambda: all(state.finished for state in client.states(ids).values()))
        ended = Counter((task.state, len(task.attempts)) for task in client.get_many(ids).values())
        assert ended == {(raftsched.State.SUCCEEDED, 1): len(ids)}


@pytest.mark.timeout(600)
def test_the_runbook_works_under_load(tmp_path):
    with Runbook(tmp_path, "operations.md") as book:

        def after(heading):
            book.run(heading)
            return client.cluster_status()

        def held(status):
            return sorted(node.replicas for node in status.nodes)

        book.run("Form a cluster")
        endpoints = book.localized(",".join(f"127.0.0.1:74{n}0" for n in (0, 1, 2, 5, 6, 7)))
        with load(endpoints) as client:
            assert held(after("Restart or upgrade")) == [6, 6, 6]
            assert "3 groups would move" in book.run("Add a node")
            assert held(client.wait_until_settled(60)) == [3, 3, 4, 4, 4]
            assert after("Moves").policy.move_bytes_per_s == 128 << 20
            book.run("Change the number of replicas")
            assert held(client.wait_until_settled(60)) == [3, 3, 4, 4, 4]
            assert held(after("Drain and remove a node")) == [4, 4, 5, 5]
            assert not [*tmp_path.glob("node5/state/*"), *tmp_path.glob("node5/log/*.sst")]
            assert after("Replace a dead node").policy.replace_dead_after.total_seconds() == 1800
            before = {node.id for node in client.wait_until_settled(60).nodes}
            book.run("Replace a disk")
            members = {node.id for node in client.wait_until_settled(60).nodes}
            assert (len(members), len(members - before)) == (3, 1)
            book.run("Run a gateway")
            assert not list(tmp_path.glob("gateway/state/*"))
            assert {node.id for node in after("Change addresses").nodes} == members
        assert "available, 3 of 3 nodes reachable" in book.run("Check on the cluster")
        assert json.loads(book.type("raftctl cluster status -o json"))["alarms"] == []
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text() and "GOAWAY" not in log.read_text()
