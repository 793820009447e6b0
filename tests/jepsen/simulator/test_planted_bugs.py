"""Each planted bug fails a run that is clean without it."""

import pytest

from jepsen.simulator import simulate
from tests.jepsen.simulator import planted, schedules
from tests.jepsen.simulator.schedules import FIVE, THREE

SEARCHED_SEEDS = 60

DIRECTED = [
    (planted.no_fsync, schedules.power_fails_everywhere_after_an_answer, THREE, "nothing_lost"),
    (planted.no_term_on_replies, schedules.replies_arrive_two_terms_late, FIVE, "only 2 of 5"),
    (
        planted.token_not_checked,
        schedules.frozen_worker_reports_while_its_successor_runs,
        THREE,
        "stale_refused",
    ),
    (
        planted.no_old_copy_check,
        schedules.old_copy_meets_the_replica_that_missed_a_task,
        THREE,
        "applied two entries",
    ),
    (planted.fire_on_own_clock, schedules.leaders_clock_leaps_a_month, THREE, "never_early"),
    (planted.reply_before_commit, schedules.cut_off_leader_takes_a_task, THREE, "nothing_lost"),
    (
        planted.lost_push_not_resent,
        schedules.leader_dies_between_a_lease_on_credit_and_its_worker,
        THREE,
        "all_finish",
    ),
    (
        planted.stale_read,
        schedules.deposed_leader_is_asked_for_a_cancelled_task,
        THREE,
        "linearizable",
    ),
]


def finds(result, symptom):
    return any(symptom in problem for problem in result.problems)


@pytest.mark.parametrize(
    ("plant", "schedule", "shape", "symptom"), DIRECTED, ids=[row[0].__name__ for row in DIRECTED]
)
def test_a_directed_schedule_catches(plant, schedule, shape, symptom, monkeypatch):
    assert simulate(0, schedule, shape).problems == []
    plant(monkeypatch)
    result = simulate(0, schedule, shape)
    assert finds(result, symptom), result.problems


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (planted.no_fsync, "is durable on only"),
        (planted.fire_on_own_clock, "never_early"),
        (planted.skips_not_recorded, "one_per_tick"),
        (planted.reply_before_commit, "is durable on only"),
    ],
)
def test_random_seeds_catch(plant, symptom, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch)
        seed = next((s for s in range(SEARCHED_SEEDS) if finds(simulate(s), symptom)), None)
    assert seed is not None
    assert simulate(seed).problems == []
