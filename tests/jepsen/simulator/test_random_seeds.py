"""Random faults break no promise, and a seed replays exactly."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import jepsen
from jepsen.checkers import CHECKERS
from jepsen.simulator import Shape, simulate
from jepsen.simulator.mix import FAULTS, FEATURES, Mix
from jepsen.simulator.moments import Moment
from raftsched.node.network.pushes import Pushes

SEEDS = 200
SEEDS_A_CASE = 25


def run_python(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(jepsen.__file__).parent.parent,
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_A_CASE))
def test_seeds_are_clean(first):
    totals = Counter()
    for seed in range(first, first + SEEDS_A_CASE):
        result = simulate(seed)
        assert result.problems == [], f"replay: python -m jepsen.simulator --trace {seed}"
        totals += result.totals
    for exercised in ("faults: power loss", "checkpoints installed", "judged: linearizable"):
        assert totals[exercised], exercised


def test_a_few_seeds_with_every_feature_reach_every_moment_and_every_checker():
    wanted = {f"reached: {moment}" for moment in Moment} | {f"judged: {name}" for name in CHECKERS}
    # These are the harness's, and lateness is judged only in the few runs that wait for calm.
    wanted -= {f"judged: {name}" for name in ("faults_took_effect", "repeats_merge", "on_time")}
    wanted |= {"struck: election", "splits", "dead letters that held a key"}
    for seed in range(20):
        result = simulate(seed, always=FEATURES.keys() - {"membership"})
        assert result.problems == [], seed
        if not (wanted := wanted - result.totals.keys()):
            break
    assert not wanted


def test_each_feature_and_fault_is_left_out_of_many_seeds_and_each_moment_is_aimed_at():
    mixes = [Mix.of(seed) for seed in range(SEEDS)]
    for part in FEATURES | FAULTS:
        assert 5 < sum(part in mix for mix in mixes) < 0.75 * SEEDS, part
    assert {aim for mix in mixes for aim in mix.aims} == set(Moment)


@pytest.mark.parametrize("network_delay_s", [0.001, 0.04])
def test_seeds_with_leases_on_credit_are_clean(network_delay_s, monkeypatch):
    pushed, send = [], Pushes.send
    monkeypatch.setattr(Pushes, "send", lambda *call: pushed.append(send(*call)))
    for seed in range(5):
        assert simulate(seed, shape=Shape(network_delay_s=network_delay_s)).problems == [], seed
    assert pushed


def test_a_seed_replays_in_any_process():
    script = "from jepsen.simulator import *; print(*(simulate(s).fingerprint for s in range(4)))"
    here = [simulate(seed).fingerprint for seed in reversed(range(4))][::-1]
    assert len(set(here)) == len(here)
    for hash_seed in ("1", "2"):
        assert run_python("-c", script, hash_seed=hash_seed).split() == here


def test_the_command_totals_a_search_and_traces_a_seed():
    assert "3 to 4: 2 clean" in run_python("-m", "jepsen.simulator", "--first=3", "--seeds=2")
    trace = run_python("-m", "jepsen.simulator", "--trace=3")
    assert f"fingerprint {simulate(3).fingerprint}" in trace
    assert "leading" in trace
    assert "Fault(" in trace
