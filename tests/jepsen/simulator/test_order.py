"""Order by key holds under random faults, and the checkers catch the bugs that would break it."""

from collections import Counter
from functools import partial

import pytest

from jepsen.checkers import OF_ORDER
from jepsen.simulator import simulate
from jepsen.simulator.simulation import random_faults
from raftsched.core.ordering import places
from raftsched.core.ordering.edits import OrderEdits
from raftsched.core.tasks.records import State

SEEDS = range(8)


def simulated(seed):
    return simulate(seed, partial(random_faults, ordered_share=1))


def test_seeds_are_clean():
    totals = Counter()
    for seed in SEEDS:
        result = simulated(seed)
        assert result.problems == [], seed
        totals += result.totals
    assert all(totals[f"judged: {checker}"] for checker in OF_ORDER)
    assert totals["dead letters that held a key"]


def retry_goes_to_the_back(monkeypatch):
    note = OrderEdits.note

    def note_with_a_new_rank(self, key, record, spec):
        if record.rank and record.state is State.RUNNING:
            note(self, key, record, spec)
            record.rank = self._rank_for(type(record)(b"", b"", "", 0, 0, 0, 0, 0), spec)
        return note(self, key, record, spec)

    monkeypatch.setattr(OrderEdits, "note", note_with_a_new_rank)


def every_task_is_a_head(monkeypatch):
    file = places._file
    monkeypatch.setattr(places, "_file", lambda *call: file(*call[:-1], may_go=True))


def dead_letter_holds_nothing(monkeypatch):
    needs_place = places._needs_place

    def unless_dead(txn, record, *rest):
        return record.state is not State.FAILED and needs_place(txn, record, *rest)

    monkeypatch.setattr(places, "_needs_place", unless_dead)


@pytest.mark.parametrize(
    ("plant", "checker"),
    [
        (retry_goes_to_the_back, "in_order"),
        (dead_letter_holds_nothing, "in_order"),
        (every_task_is_a_head, "one_at_a_time"),
    ],
)
def test_a_planted_bug_is_caught(plant, checker, monkeypatch):
    plant(monkeypatch)
    assert any(each.startswith(checker) for seed in SEEDS for each in simulated(seed).problems)
