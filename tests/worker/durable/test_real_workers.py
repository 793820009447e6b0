"""Durable functions on a real node: in each way of running a handler, and after a kill."""

import uuid
from decimal import Decimal

import pytest

import raftsched
from raftsched import State
from tests.worker.durable import handlers
from tests.worker.durable.handlers import lines_of
from tests.worker.processes import worker_process
from tests.worker.scripted import until

APP = (f"{handlers.__name__}:app",)
MODES = ["on_thread", "on_loop", "in_process", "on_loop_in_process"]


def new_app(endpoints):
    return raftsched.App(endpoints, tenant=f"durable-{uuid.uuid4().hex}")


def waits_for(client, task):
    journal = client.get(task.id).journal
    return [each.name for each in journal.waits_for] if journal else []


@pytest.fixture(scope="module")
def client(endpoints):
    """A client of a worker that has one slot, so that a wait which held it would never end."""
    app = new_app(endpoints)
    with app.client, worker_process(app.settings, "--concurrency", "1", app=APP):
        yield app.client


@pytest.mark.parametrize("mode", MODES)
def test_every_call_works_and_a_cancel_compensates(client, tmp_path, mode):
    paths = tmp_path / "kept", tmp_path / "cancelled"
    kept, cancelled = (client.submit(mode, {"path": str(path)}) for path in paths)
    until(lambda: waits_for(client, kept) == waits_for(client, cancelled) == ["count"])
    client.signal(kept.id, "count", 2)
    client.cancel(cancelled.id)
    assert Decimal(client.wait(kept.id, 60).result) == 6
    assert client.wait(cancelled.id, 60).state is State.CANCELLED
    assert [*map(lines_of, paths)] == [["charge"], ["charge", "refund"]]


def test_another_process_goes_on_where_a_killed_one_was(endpoints, tmp_path, monkeypatch):
    app, path = new_app(endpoints), tmp_path / "ran"

    def wait_for_backoff(tries):
        until(lambda: lines_of(path).count("second") == tries)
        until(lambda: waits_for(client, retried) == ["second"])

    with app.client as client:
        retried = client.submit("backs_off", {"path": str(path)})
        gathered = client.submit("ten_together")
        monkeypatch.setenv("PYTHONHASHSEED", "1")
        with worker_process(app.settings, app=APP) as killed:
            wait_for_backoff(1)
            client.reschedule(retried.id, delay=0)
            wait_for_backoff(2)
            until(lambda: waits_for(client, gathered) == ["go"])
        monkeypatch.setenv("PYTHONHASHSEED", "2")
        with worker_process(app.settings, app=APP):
            client.reschedule(retried.id, delay=0)
            client.signal(gathered.id, "go")
            assert client.wait(gathered.id, 60).result == [[n, killed.pid] for n in range(10)]
            assert client.wait(retried.id, 60).state is State.SUCCEEDED
        assert [each.failed_tries for each in client.journal(retried.id)] == [0, 2]
    assert lines_of(path) == ["first", "second", "second", "second"]
