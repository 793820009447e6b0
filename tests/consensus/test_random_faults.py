"""Every fault at once. The rig checks safety throughout, and each run must end converged."""

import pytest

from tests.consensus.chaos import Chaos


@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_a_group_stays_safe_and_converges(first_seed):
    runs = [Chaos(seed).run() for seed in range(first_seed, first_seed + 20)]
    # Runs in which little happened would prove little.
    assert sum(len(run.group.history) for run in runs) > 500
    assert sum(len(run.group.leaders) for run in runs) > 60
    assert sum(run.group.reads_served for run in runs) > 200
    sent = [message for run in runs for *_, message in run.group.sent]
    assert sum(getattr(message, "can_wait", False) for message in sent) > 20
    assert sum(run.installs for run in runs) > 10


@pytest.mark.parametrize("seed", range(3))
def test_a_run_replays_exactly(seed):
    assert Chaos(seed).run().group.sent == Chaos(seed).run().group.sent
