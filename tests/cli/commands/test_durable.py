"""`raftctl task` on a durable function, which a test cluster runs."""

import pytest

import raftsched
from raftsched.cli.commands.task.journal_printers import DESCRIBED_ROWS
from raftsched.cli.common.invocation import Invocation


@pytest.fixture
def cluster(raftctl, monkeypatch):
    """A cluster in which the task `order` has run some steps, and waits for an approval."""
    app = raftsched.App()

    @app.task
    def fulfil():
        ctx = raftsched.context()
        for number in range(DESCRIBED_ROWS + 1):
            ctx.step("pick", lambda number=number: number)
        return ctx.receive("approval", bool)

    with raftsched.testing.cluster(app) as running:
        monkeypatch.setattr(Invocation, "client", running.client)
        fulfil.options(id="order").submit()
        running.advance()
        yield running


def test_describe_shows_the_last_entries_the_wait_and_the_mailbox(raftctl, cluster):
    raftctl("task signal order note")
    text = raftctl("task describe order").stdout
    assert "it waits for the signal 'approval'" in text
    assert "`raftctl task journal` lists: 2\n" in text
    rows = [line.split() for line in text.splitlines()]
    assert [row[:3] + row[-1:] for row in rows if "pick#3" in row or "pick#2" in row] == [
        ["pick#3", "step", "SUCCEEDED", "2"]
    ]
    assert rows[-1][0] == "note"

    described = raftctl.json("task describe order")
    assert described["journal"]["waits_for"][0]["name"] == "approval"
    assert [each["name"] for each in described["waiting_signals"]] == ["note"]
    assert described["entries"] == raftctl.json("task journal order")
    assert [each["result"] for each in described["entries"]] == [*range(DESCRIBED_ROWS + 1), None]


def test_a_function_is_signalled_retried_from_a_step_and_cancelled(raftctl, cluster):
    assert "not JSON" in raftctl("task signal order approval --payload yes", code=2).stderr
    raftctl("task signal order approval --payload true")
    assert cluster.client.wait("order").result is True
    assert "it is SUCCEEDED" in raftctl("task signal order approval", code=1).stderr

    assert "no entry 'pack'" in raftctl("task retry order --from-step pack", code=1).stderr
    assert "goes with an id" in raftctl("task retry --all --from-step pick", code=2).stderr
    raftctl("task retry order --from-step pick#2")
    assert [each["label"] for each in raftctl.json("task journal order")] == ["pick"]

    assert "compensating steps" in raftctl("task cancel order").stderr
    assert raftctl.json("task cancel order --force")["state"] == "CANCELLED"
