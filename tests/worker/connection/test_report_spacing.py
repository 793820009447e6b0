import time
from types import SimpleNamespace

import pytest

import raftsched
from raftsched.worker import Worker
from raftsched.worker.connection import stream
from tests.worker.scripted import leased


@pytest.mark.parametrize(
    ("may_wait", "gives_receipts", "concurrency", "waits"),
    [
        (True, False, 16, True),
        (False, False, 16, False),  # A limit or a workflow waits, or the node is of release 0.1.0.
        (True, True, 16, False),  # A caller may be waiting for one task after another.
        (True, False, 2, False),  # The next task needs the slot.
    ],
)
def test_a_report_waits_for_others_only_if_nothing_waits_for_it(
    node, monkeypatch, may_wait, gives_receipts, concurrency, waits
):
    sleeps = []
    monkeypatch.setattr(
        stream, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleeps.append)
    )
    monkeypatch.setattr(stream, "REPORT_SPACING_S", 3600)
    monkeypatch.setattr("raftsched.worker.connection.prefetch.MAX_PREFETCH", 0)
    monkeypatch.setattr(stream, "_LINGER_S", 0)
    app = raftsched.App(tenant="probe")
    app.task(name="quick")(lambda: None)
    node.gives_receipts = gives_receipts
    worker = Worker(app, endpoints=node.endpoint, concurrency=concurrency, lease=1)
    with worker:
        first = node.stream()
        for count in 1, 2:
            first.send(tasks=[leased("quick", f"t{count}")], reports_may_wait=may_wait)
            first.outcomes(count)
            if gives_receipts:
                first.round_trip()
        worker.stop(drain=False)
    assert len(sleeps) == waits
