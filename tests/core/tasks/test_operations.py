from pathlib import Path

import pytest

from raftsched.core.machine.requests import Refusal
from raftsched.core.tasks.commands import ChangeTasks, Complete, Operation, Report
from raftsched.core.tasks.operations import EFFECTS, Effect
from raftsched.core.tasks.records import Outcome, State
from raftsched.limits import HOUR_US, REQUEST_MEMORY_US, SECOND_US
from raftsched.storage import keys
from tests.core.rig import START_US, TENANT

LATER_US = START_US + HOUR_US


def bring_to(partition, state):
    if state in (State.WAITING, State.SKIPPED):
        partition.plant(state)
        return
    partition.submit(
        due_us=-SECOND_US if state is State.SCHEDULED else 0,
        expires_us=1 if state is State.EXPIRED else LATER_US,
        labels=(("user", "7"),),
    )
    endings = {
        State.RETRYING: Outcome.FAILED,
        State.SUCCEEDED: Outcome.SUCCEEDED,
        State.FAILED: Outcome.FAILED_PERMANENTLY,
    }
    if state in endings:
        partition.run(endings[state], result=b"result")
    elif state is State.RUNNING:
        partition.lease()
    elif state in (State.PAUSED, State.CANCELLED):
        partition.change(Operation.PAUSE if state is State.PAUSED else Operation.CANCEL)
    assert partition.state() is state


@pytest.mark.parametrize("operation", Operation, ids=lambda each: each.name)
@pytest.mark.parametrize("state", EFFECTS, ids=lambda each: each.name)
def test_each_operation_does_what_the_table_says(partition, state, operation):
    bring_to(partition, state)
    before, effect = partition.record(), EFFECTS[state][operation]
    due_us = LATER_US if operation is Operation.RESCHEDULE else 0
    answer = partition.change(operation, due_us=due_us)
    assert isinstance(answer, Refusal) == (effect is Effect.NO)
    if effect in (Effect.NO, Effect.SAME):
        assert partition.record() == before
    elif effect is Effect.DELETE:
        assert partition.seen() is None
    else:
        after = partition.record()
        assert (partition.state(), after.due_us) == {
            Effect.CANCEL: (State.CANCELLED, before.due_us),
            Effect.PAUSE: (State.PAUSED, before.due_us),
            Effect.RESUME: (State.QUEUED, before.due_us),
            Effect.MOVE: (State.SCHEDULED if state is State.QUEUED else state, LATER_US),
            Effect.NOW: (State.QUEUED, START_US),
            Effect.AGAIN: (State.QUEUED, START_US),
        }[effect]
        assert after.version > before.version
        assert after.idempotency_key(b"t") == before.idempotency_key(b"t")
        assert after.failures == (0 if effect is Effect.AGAIN else before.failures)
        assert after.result == b""


def test_the_manual_has_the_same_table():
    manual = (Path(__file__).parents[3] / "docs/tasks.md").read_text()
    section = manual.partition("## Operations")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]
    assert [[cell.strip() for cell in row] for row in rows] == [
        ["state", *(operation.name.lower() for operation in Operation)],
        *([state.name, *(each.value for each in row.values())] for state, row in EFFECTS.items()),
    ]


def test_a_request_takes_effect_once_while_it_is_remembered(partition):
    partition.submit()
    partition.change(Operation.PAUSE, request_id="r")
    partition.change(Operation.RESUME)
    partition.advance(REQUEST_MEMORY_US - SECOND_US)
    assert partition.change(Operation.PAUSE, request_id="r").state is State.QUEUED
    partition.advance(SECOND_US)
    assert partition.change(Operation.PAUSE, request_id="r").state is State.PAUSED


def test_a_delayed_copy_of_a_refused_request_is_refused_too(partition):
    refusal = partition.change(Operation.CANCEL, request_id="r")
    partition.submit()
    assert partition.change(Operation.CANCEL, request_id="r") == refusal
    assert (refusal.reason, partition.state()) == ("NOT_FOUND", State.QUEUED)


def test_a_task_cannot_be_rescheduled_past_its_deadline(partition):
    partition.submit(expires_us=LATER_US)
    assert "start deadline" in partition.change(Operation.RESCHEDULE, due_us=LATER_US + 1).message
    assert partition.state() is State.QUEUED


@pytest.mark.parametrize("operation", [Operation.REPLAY, Operation.PURGE])
def test_a_dead_letter_that_leaves_in_the_entry_that_made_it_raises_no_alert(partition, operation):
    partition.submit()
    [token] = partition.lease()
    partition.apply(
        Complete(TENANT, [Report("t", token, Outcome.FAILED_PERMANENTLY)]),
        ChangeTasks(TENANT, "request", operation, ["t"]),
    )
    assert partition.state() in (State.QUEUED, None)
    assert partition.store.get(keys.of_tenant(keys.DEAD_LETTERS, TENANT, "default")) is None
