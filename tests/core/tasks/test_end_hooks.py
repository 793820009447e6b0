"""A follower hears of each task's end once, however it came about."""

from raftsched.core.tasks import end_hooks
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import SECOND_US
from raftsched.storage import keys
from tests.core.rig import Partition


def test_a_follower_hears_of_ends_and_not_of_retries_or_replacements(monkeypatch):
    partition, heard = Partition(), []

    def listen(txn, tasks, state):
        heard.extend((keys.id_of(key), state) for key, _ in tasks)

    monkeypatch.setattr(end_hooks, "ON_END", (*end_hooks.ON_END, listen))
    partition.submit(max_attempts=2)
    partition.run(Outcome.FAILED, retry_after_us=SECOND_US)
    partition.advance(SECOND_US)
    assert heard == []
    partition.run(Outcome.FAILED)
    partition.change(Operation.REPLAY)
    [token] = partition.lease()
    partition.submit(payload=b"next", replace=True)
    partition.report(token, Outcome.SUCCEEDED)
    partition.run(Outcome.SUCCEEDED)
    partition.submit("cancelled")
    partition.change(Operation.CANCEL, "cancelled")
    partition.submit("late", expires_us=partition.now_us + SECOND_US)
    partition.advance(2 * SECOND_US)
    assert heard == [
        ("t", State.FAILED),
        ("t", State.SUCCEEDED),
        ("cancelled", State.CANCELLED),
        ("late", State.EXPIRED),
    ]
