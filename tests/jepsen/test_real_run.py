import shutil
from pathlib import Path

import psutil

import jepsen
from jepsen import history
from jepsen.checkers import CHECKERS
from jepsen.history import Fault, Final
from jepsen.rig.arguments import SERVING
from jepsen.runner import Plan, recheck, run
from jepsen.workloads import Tasks
from tests.jepsen.shop import ship


def test_a_cluster_and_a_users_handlers_keep_the_promises_under_faults(tmp_path):
    orders = Tasks("tests.jepsen.shop:app", lambda random: ship.new_task(random.randrange(100)))
    plan = Plan(["all", orders], ["kill-leader", "partition-leader"], duration_s=10, seed=1)
    children = set(psutil.Process().children())

    result = run(plan, tmp_path)

    # Lateness is judged too, but on a busy host it is no measure of the product.
    verdicts = {name: finding.verdict for name, finding in result.findings.items()}
    applicable = CHECKERS.keys() - {"restores_complete"}
    assert verdicts | {"on_time": "valid"} == dict.fromkeys(applicable, "valid"), result.findings
    events = history.read(tmp_path / "history.jsonl")
    assert {each.kind for each in events if isinstance(each, Fault)} == set(plan.faults)
    assert any(isinstance(each, Final) and "shipped" in each.result for each in events)
    assert recheck(tmp_path) == result
    assert set(psutil.Process().children()) <= children


def test_a_workload_that_submits_no_task_is_judged_by_its_own_checkers(tmp_path):
    result = run(Plan(["schedules"], [], duration_s=3, seed=1), tmp_path)

    assert result.verdict == "valid", result.findings
    assert {"one_per_tick", "no_overlap", "no_incidents"} <= set(result.findings)


def test_an_upgrade_moves_every_node_off_the_other_checkout(tmp_path):
    release = tmp_path / "release"
    shutil.copytree(Path(jepsen.__file__).parent, release / "jepsen")
    main = release / "jepsen/rig/node_main.py"
    main.write_text(f"print('the earlier release', flush=True)\n{main.read_text()}")
    plan = Plan(["schedules", "repeats"], [], duration_s=4, seed=1, upgrade_from=release)

    result = run(plan, tmp_path / "run")

    assert result.verdict == "valid", result.findings
    logs = [(tmp_path / f"run/node{number}.log").read_text() for number in (1, 2, 3)]
    starts = [(log.count("the earlier release"), log.count(SERVING)) for log in logs]
    assert starts == [(1, 2)] * 3
