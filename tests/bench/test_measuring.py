import time

import msgspec

from raftsched.bench.runs import Runs
from raftsched.bench.samples import evenly, samples
from raftsched.bench.workloads import judged


def test_payloads_are_varied_json_of_about_100_bytes():
    tasks = list(samples(50_000, evenly(100, time.time(), 7), random_ids=True))
    assert 95 <= sum(len(msgspec.json.encode(task.payload)) for task in tasks) / 100 <= 105
    assert len({task.payload["order"] for task in tasks}) == len({task.id for task in tasks}) == 100


def test_early_repeated_and_missing_runs_are_counted(tmp_path):
    log = tmp_path / "runs"
    log.touch()
    runs = Runs(log, range(10, 14))
    log.write_text("10 5.0 5.25\n11 5.0 4.5\n10 5.0 9.0\n3 1.0 9.0\n12 5.0 5")
    runs.read()
    assert runs.counts() == {"tasks": 4, "missing": 2, "early": 1, "repeated": 2}
    assert runs.lateness()["late_max_ms"] == 250


def test_a_run_is_void_if_submitting_overran_or_tasks_are_missing():
    assert judged({"missing": 0}, slack_s=0.1).void is None
    assert "overran the due time by 0.50 s" in judged({"missing": 0}, slack_s=-0.5).void
    assert judged({"missing": 3}).void == "3 tasks are missing"
