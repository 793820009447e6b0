import json

import pytest
from click.testing import CliRunner

from raftsched.bench.workloads import WORKLOADS
from raftsched.cli import main

RUN_TASKS = ["everyday", "everyday-peak", "herd", "scattered-herd", "lateness"]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_handles_every_task_and_leaves_none_pending(client, workload):
    run = CliRunner().invoke(main, ["bench", workload, "--tasks", "30", "-o", "json"])

    result = json.loads(run.stdout)
    assert result["tasks"] == 30
    assert result["void"] is None or "overran" in result["void"]  # That is a matter of speed.
    assert run.exit_code == (1 if result["void"] else 0)
    if workload in RUN_TASKS:
        assert (result["missing"], result["early"], result["repeated"]) == (0, 0, 0)
    if workload.startswith("everyday"):
        assert 0 < result["start_p50_ms"] <= result["start_max_ms"]
        parts = result["cpu_us_producers"] + result["cpu_us_worker1"]
        assert result["cpu_us_all"] == pytest.approx(parts)
    (queue,) = client.queues()
    assert (queue.name, queue.pending, queue.running) == (result["queue"], 0, 0)
    assert queue.succeeded >= 30


def test_plain_handlers_on_two_workers_are_reported_in_a_table(raftctl, client):
    table = raftctl("bench scattered-herd --tasks 30 --threads --workers 2 --work 1ms").stdout

    figures = dict(line.split() for line in table.splitlines())
    assert (figures["tasks"], figures["missing"]) == ("30", "0")
    assert {"per_s", "durable_per_s", "cpu_us_worker1", "cpu_us_worker2"} <= figures.keys()


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("stampede", 2, "'herd'"),
        ("herd --tasks 3000000", 2, "--tasks"),
        ("herd --work 1h", 2, "at most 10s"),
        ("herd --call-timeout 100ms", 3, "--endpoints"),
    ],
)
def test_what_cannot_run_is_refused(raftctl, line, code, message):
    assert message in raftctl(f"bench {line}", code=code).stderr
