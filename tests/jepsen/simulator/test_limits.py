"""Limits hold under random faults, and the checkers catch the bugs that would break them."""

from collections import Counter
from functools import partial

import pytest

from jepsen.checkers import OF_LIMITS
from jepsen.simulator import simulate
from jepsen.simulator.shape import Shape
from jepsen.simulator.simulation import random_faults
from raftsched.consensus import Timeouts
from raftsched.core.limits.permits.accounting import PermitAccounting
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.node.environment import Tuning
from raftsched.node.leader.limits import permit_borrower

# The scrubber must come round to a flipped bit before the run gives up waiting.
SHAPE = Shape(partitions=3, tuning=Tuning(Timeouts(0.25, 0.6), log_entries=40, scrub_rest_s=0.5))
SEEDS = range(12)


def simulated(seed):
    return simulate(seed, partial(random_faults, limited_share=1), SHAPE)


def test_seeds_are_clean():
    totals = Counter()
    for seed in SEEDS:
        result = simulated(seed)
        assert result.problems == [], seed
        totals += result.totals
    assert all(totals[f"judged: {checker}"] for checker in OF_LIMITS)


def running_not_reported(monkeypatch):
    monkeypatch.setattr(permit_borrower, "read_running", lambda store, tenant: [])


def bucket_always_full(monkeypatch):
    monkeypatch.setattr(
        TokenBucket, "refill", lambda self, rate, now_us: setattr(self, "missing", 0)
    )


def one_permit_never_returned(monkeypatch):
    free = PermitAccounting._free

    def less_one(self, scopes):
        rooms = free(self, scopes).items()
        return {scope: room - (self._limits_on(scope).max_running > 2) for scope, room in rooms}

    monkeypatch.setattr(PermitAccounting, "_free", less_one)


@pytest.mark.parametrize(
    ("plant", "checker"),
    [
        (running_not_reported, "never_above_limit"),
        (bucket_always_full, "within_rate"),
        (one_permit_never_returned, "no_permit_leaked"),
    ],
)
def test_a_planted_bug_is_caught(plant, checker, monkeypatch):
    plant(monkeypatch)
    assert any(checker in problem for seed in SEEDS for problem in simulated(seed).problems)
