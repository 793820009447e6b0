import asyncio

import pytest

from benchmarks.durable import apps
from benchmarks.durable.workloads import durable, raftsched_servers
from benchmarks.trials.sleeping import pending, replay, sleeping
from benchmarks.trials.trial import Trial
from raftsched.local_cluster import LocalCluster


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("durable"), nodes=1, partitions=1) as cluster:
        yield Trial(cluster, scale=0.0001)


def figures_of(rows):
    measured = dict(rows)
    assert [each.void for each in measured.values()] == [None] * len(measured)
    return {name: each.figures for name, each in measured.items()}


def test_steps_signals_and_rates_are_measured(trial, tmp_path):
    rows = figures_of(durable(raftsched_servers(trial.cluster, "async"), tmp_path, trial.scale))
    assert rows["durable-step"]["step_p50_ms"] > 0 and rows["durable-signal"]["signal_p50_ms"] > 0
    assert rows["durable-1000"]["functions"] >= 4


def test_a_function_that_skips_a_step_counts_as_wrong():
    class Skipping:
        async def chain(self, id, value):
            for _ in range(apps.STEPS - 1):
                value = apps.advance(value)
            return value

    assert asyncio.run(apps.answer(Skipping(), apps.Request("chain", 3, 0))).wrong == 3


def test_a_replay_is_one_read_and_repeats_no_step(trial):
    row = figures_of(replay(trial))["replay"]
    assert (row["reads"], row["repeated"], row["wrong"]) == (1, 0, 0)


@pytest.mark.parametrize("fill", [sleeping, pending])
def test_every_task_that_was_weighed_still_waits_after_a_restart(trial, fill):
    [row] = figures_of(fill(trial)).values()
    assert (row["tasks"], row["missing"]) == (100, 0)
