"""The examples that use nothing but proto/, against real nodes."""

import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

import raftsched
from raftsched.local_cluster import LocalCluster
from tests.processes.rig import ROOT, until

EXAMPLES = ROOT / "examples"
COUNT = 150


def programs_in(language, directory):
    if language == "node":
        if not (EXAMPLES / "node" / "node_modules").exists():
            pytest.skip("run `npm install` in examples/node")
        return [["node", EXAMPLES / "node" / f"{name}.js"] for name in ("producer", "worker")]
    if not Path("/usr/share/gocode/src/google.golang.org/grpc").exists():
        pytest.skip("the packages that examples/go/build.sh names are not installed")
    subprocess.run([EXAMPLES / "go" / "build.sh", directory], check=True)
    return [[directory / "producer"], [directory / "worker"]]


@contextmanager
def running(command, endpoints, tenant="default"):
    variables = os.environ | {"RAFTSCHED_ENDPOINTS": endpoints, "RAFTSCHED_TENANT": tenant}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("language", ["node", "go"])
def test_a_pair_loses_and_repeats_nothing_when_its_node_and_leader_is_killed(language, tmp_path):
    producer_command, worker_command = programs_in(language, tmp_path / "programs")
    with LocalCluster(tmp_path, nodes=3) as cluster:
        doomed = cluster.busiest_leader()
        endpoints = ",".join(n.address for n in sorted(cluster.nodes, key=lambda n: n != doomed))
        with (
            running(worker_command, endpoints) as worker,
            running([*producer_command, str(COUNT)], endpoints) as producer,
        ):
            started = [worker.stdout.readline() for _ in range(COUNT // 5)]
            doomed.kill()
            total = sum(n * n for n in range(COUNT + 1))
            assert producer.communicate(timeout=120)[0] == f"{COUNT} squares add up to {total}\n"
            worker.kill()
            started += worker.stdout.readlines()
        with raftsched.Client(cluster.endpoints, tenant="default") as client:
            assert sorted(started) == [f"started {task.id}\n" for task in client.list()]
    assert len(started) == COUNT


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_takes_a_task_through_its_life(endpoints):
    with running([EXAMPLES / "grpcurl.sh"], endpoints) as script:
        printed = script.communicate(timeout=60)[0]
    assert script.returncode == 0 and '"state": "STATE_SUCCEEDED"' in printed
    with raftsched.Client(endpoints, tenant="default") as client:
        [task] = client.list(type="greet", with_payloads=True)
    assert (task.payload, task.result) == ({"name": "world"}, "hello, world")


def test_nodes_durable_function_is_approved_refused_and_cancelled(endpoints, tmp_path):
    _, worker_command = programs_in("node", tmp_path)
    tenant = f"node-{uuid.uuid4().hex}"
    with (
        raftsched.Client(endpoints, tenant=tenant) as client,
        running(worker_command, endpoints, tenant) as worker,
        running(["node", EXAMPLES / "node" / "order.js"], endpoints, tenant) as order,
    ):
        refused, cancelled = (client.submit("order", {"sides": [1]}) for _ in range(2))
        client.signal(refused.id, "approval", False)
        until(lambda: "approval" in [each.name for each in client.journal(cancelled.id)])
        client.cancel(cancelled.id)
        printed = order.communicate(timeout=60)[0]
        assert printed == "charge, sleep, approval, square, square, join: [9,16]\n"
        assert client.wait(refused.id, 60).result == []
        assert client.wait(cancelled.id, 60).state is raftsched.State.CANCELLED
        worker.kill()
        effects = [line.split() for line in worker.stdout if not line.startswith("started")]
    assert sorted(each[0] for each in effects) == ["charged"] * 3 + ["refunded"] * 2
