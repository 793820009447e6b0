import json
import time

import msgspec
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.results import Results, Run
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


def test_a_void_run_adds_its_faults_but_not_its_speed(tmp_path):
    results = Results(tmp_path / "results.json", scale=1)
    for system, figures, void in [
        ("raftsched", {"per_s": 14, "early": 0}, None),
        ("raftsched", {"per_s": 18, "early": 0}, None),
        ("raftsched", {"per_s": 1, "early": 2}, "overran"),
        ("raftsched-1", {"per_s": 24, "early": 0}, None),
        ("pgqueuer", {"per_s": 10, "early": 5}, None),
    ]:
        results.add(Run("herd", system, 1, 0, figures, void))
    results.add(Run("submit", "raftsched", 1, 0, {"per_s": 7}))

    targets = json.loads(results.path.read_text())["targets"]
    assert [(each["value"], each["ratio"], each["outcome"]) for each in targets] == [
        (16, 1.6, "met"),
        (24, 2.4, "missed"),
        (7, None, "not measured"),
        (2, None, "missed"),
    ]


def test_the_suite_saves_each_run_with_the_cpu_of_each_process(tmp_path):
    path = tmp_path / "results.json"
    arguments = ["submit", "--systems", "raftsched-1", "--tasks", "50", "--rounds", "1"]
    arguments += ["--scratch", str(tmp_path), "--results", str(path)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)

    (run,) = json.loads(path.read_text())["runs"]
    assert (run["void"], run["figures"]["tasks"]) == (None, 50)
    assert {"cpu_us_node1", "cpu_us_client"} <= run["figures"].keys()
    assert str(path) in result.stdout
