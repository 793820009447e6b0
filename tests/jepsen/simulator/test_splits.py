"""Splits keep every promise under random faults, and each bug planted in them is caught."""

import pytest

from jepsen.simulator import simulate
from raftsched.consensus import Replica
from raftsched.core.splits.division import Division
from raftsched.node import node
from raftsched.storage import keys

SEARCHED_SEEDS = 40


def foreign_requests_are_served(patch):
    patch.setattr(node, "require_own", lambda group, last_split, request: None)


def writes_during_the_copy_are_missed(patch):
    patch.setattr(Division, "_note", lambda self, changes: None)


def the_seal_does_not_end_the_term(patch):
    patch.setattr(Replica, "propose_last", Replica.propose)


def both_halves_keep_a_task(patch):
    copy = Division._copy

    def copy_to_both(self, key, value, *, is_new):
        if not key.startswith(keys.TASKS):
            return copy(self, key, value, is_new=is_new)
        for half in self._halves:
            half.put(key, value, is_new=is_new)
        return None

    patch.setattr(Division, "_copy", copy_to_both)


def the_parent_keeps_its_slots(patch):
    finish = Division.finish

    def finish_and_forget(self, position):
        finish(self, position)
        self._parent.store.write({keys.LAST_SPLIT: None})

    patch.setattr(Division, "finish", finish_and_forget)


def the_child_forgets_the_last_token(patch):
    finish = Division.finish

    def finish_and_forget(self, position):
        finish(self, position)
        self._child.store.write({keys.COUNTERS: None})

    patch.setattr(Division, "finish", finish_and_forget)


def splitting(seed):
    return simulate(seed, elastic_share=0, splitting_share=1)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (foreign_requests_are_served, "whose slot it does not own"),
        (writes_during_the_copy_are_missed, "nothing_lost"),
        (the_seal_does_not_end_the_term, "whose slot it does not own"),
        (both_halves_keep_a_task, "whose slot it does not own"),
        (the_parent_keeps_its_slots, "both own"),
        (the_child_forgets_the_last_token, "tokens_grow"),
    ],
)
def test_random_seeds_catch(plant, symptom, monkeypatch):
    def is_caught(seed):
        return any(symptom in problem for problem in splitting(seed).problems)

    with monkeypatch.context() as patch:
        plant(patch)
        seed = next(filter(is_caught, range(SEARCHED_SEEDS)), None)
    assert seed is not None
    clean = splitting(seed)
    assert clean.problems == []
    assert clean.totals["splits"] and clean.totals["judged: one_owner"]
