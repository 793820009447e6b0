import json

from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.results import Results, Run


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
