"""Each planted bug fails a run that is clean without it."""

from itertools import chain
from pathlib import Path

import pytest
from click.testing import CliRunner

import jepsen
from jepsen.simulator import simulate
from jepsen.simulator.command import main
from jepsen.simulator.mix import FEATURES, Mix
from jepsen.simulator.planted import BUGS, replication
from jepsen.simulator.planted.search import catching_seeds, seeds_with_symptom
from tests.jepsen.simulator import schedules
from tests.jepsen.simulator.schedules import FIVE, THREE
from tests.jepsen.simulator.test_random_seeds import SEEDS

# The search ends at the first catch. So many seeds keep it from failing by bad luck, when a change
# to the code has reshuffled them.
SEARCHED_SEEDS = 1000

DIRECTED = [
    (replication.no_fsync, schedules.power_fails_everywhere_after_an_answer, THREE, "nothing_lost"),
    (replication.no_term_on_replies, schedules.replies_arrive_two_terms_late, FIVE, "only 2 of 5"),
    (
        replication.token_not_checked,
        schedules.frozen_worker_reports_while_its_successor_runs,
        THREE,
        "stale_refused",
    ),
    (
        replication.no_old_copy_check,
        schedules.old_copy_meets_the_replica_that_missed_a_task,
        THREE,
        "applied two entries",
    ),
    (replication.fire_on_own_clock, schedules.leaders_clock_leaps_a_month, THREE, "never_early"),
    (replication.reply_before_commit, schedules.cut_off_leader_takes_a_task, THREE, "nothing_lost"),
    (
        replication.lost_push_not_resent,
        schedules.leader_dies_between_a_lease_on_credit_and_its_worker,
        THREE,
        "all_finish",
    ),
    (
        replication.stale_read,
        schedules.deposed_leader_is_asked_for_a_cancelled_task,
        THREE,
        "linearizable",
    ),
]


def finds(result, symptom):
    return any(symptom in problem for problem in result.problems)


@pytest.mark.parametrize(
    ("bug", "schedule", "shape", "symptom"), DIRECTED, ids=[row[0].name for row in DIRECTED]
)
def test_a_directed_schedule_catches(bug, schedule, shape, symptom):
    assert simulate(0, schedule, shape).problems == []
    with bug.planted():
        result = simulate(0, schedule, shape)
    assert finds(result, symptom), result.problems


@pytest.mark.parametrize("name", BUGS)
def test_random_seeds_catch(name):
    def cost(seed):
        """Each feature takes time, and those that lengthen a run take most."""
        features = FEATURES.keys() & Mix.of(seed).parts
        return len(features) + 3 * len(features & {"splits", "membership"})

    # test_random_seeds.py shows that the first seeds are clean, so only later ones are run twice.
    seeds = chain(
        seeds_with_symptom(BUGS[name], sorted(range(SEEDS), key=cost)),
        catching_seeds(BUGS[name], range(SEEDS, SEARCHED_SEEDS)),
    )
    assert next(seeds, None) is not None


def test_the_docs_list_every_bug():
    page = (Path(jepsen.__file__).parent.parent / "docs/testing.md").read_text()
    assert [bug.name for bug in BUGS.values() if f"| {bug.description} |" not in page] == []


def test_the_command_reports_catches_and_fails_on_a_miss():
    lacking = next(seed for seed in range(SEEDS) if "splits" not in Mix.of(seed))
    bugs = "--planted=no_fsync", "--planted=the_parent_keeps_its_slots"
    result = CliRunner().invoke(main, [*bugs, f"--first={lacking}", "--seeds=1", "--jobs=1"])
    assert "| The log is not fsynced. | 1 | 1 |" in result.output
    assert "| Both halves of a split claim a slot. | not within 1 | - |" in result.output
    assert result.exit_code == 1
