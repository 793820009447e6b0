"""The files in cluster/ pass their own tools' checks, and ask only for what raftctl has."""

import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import kubernetes_validate
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from raftsched.cli import main
from raftsched.cli.commands.worker import run as run_worker
from raftsched.gateway.transport.health import READINESS
from raftsched.worker.worker import DEFAULT_DRAIN_TIMEOUT
from tests.processes.rig import ROOT

CLUSTER = ROOT / "cluster"
IMAGE_VARIABLES = dict(re.findall(r"(RAFTSCHED_\w+)=(\S+)", (CLUSTER / "Dockerfile").read_text()))


def documents(name):
    return list(YAML(typ="safe", pure=True).load_all(CLUSTER / name))


def config_of(arguments, variables):
    """What `raftctl serve` would run. Nothing is started."""
    with mock.patch("raftsched.server.run") as run:
        result = CliRunner().invoke(main, arguments, env=variables)
    assert result.exit_code == 0, result.output
    return run.call_args.args[0]


def test_the_unit_starts_a_node_in_its_state_directory():
    unit = dict(re.findall(r"^(\w+)=(.*)", (CLUSTER / "raftsched.service").read_text(), re.M))
    command = unit["ExecStart"].replace("/etc/raftsched/node.yaml", str(CLUSTER / "node1.yaml"))
    config = config_of(shlex.split(command)[1:], {})
    assert str(config.data_dir) == f"/var/lib/{unit['StateDirectory']}"
    assert (unit["Restart"], config.if_removed) == ("on-failure", "exit")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("name", ["raftsched.service", "raftsched-worker.service"])
def test_systemd_finds_no_fault_in_a_unit(tmp_path, name):
    # It checks that the program exists, so one that does takes the place of raftctl.
    path = tmp_path / name
    path.write_text(re.sub(r"/[\w/.]+/raftctl", sys.executable, (CLUSTER / name).read_text()))
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    # It only warns of a setting that it does not know.
    assert done.returncode == 0 and path.name not in done.stderr, done.stderr


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="Compose is not installed")
def test_compose_finds_no_fault_in_its_file():
    command = ["docker-compose", "--file", CLUSTER / "compose.yaml", "config", "--quiet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_manifests_fit_the_schemas_of_kubernetes():
    for document in documents("kubernetes.yaml") + documents("kubernetes-worker.yaml"):
        assert kubernetes_validate.validate(document, "1.33", strict=True)


def drain_timeout_s(command):
    assert command[1:3] == ["worker", "run"]
    return run_worker.make_context("run", command[3:]).params["drain_timeout"].total_seconds()


def test_a_worker_is_not_killed_before_it_has_handed_its_tasks_back():
    [deployment] = documents("kubernetes-worker.yaml")
    pod = deployment["spec"]["template"]["spec"]
    timeout_s = drain_timeout_s(pod["containers"][0]["command"])
    assert timeout_s == DEFAULT_DRAIN_TIMEOUT.total_seconds()
    assert timeout_s + 10 <= pod["terminationGracePeriodSeconds"]
    text = (CLUSTER / "raftsched-worker.service").read_text()
    unit = dict(re.findall(r"^(\w+)=(.*)", text, re.M))
    timeout_s = drain_timeout_s(shlex.split(unit["ExecStart"]))
    assert timeout_s + 10 <= int(unit["TimeoutStopSec"].removesuffix("s"))


def test_the_account_of_the_image_has_a_home_and_is_the_one_that_the_pods_use():
    image = (CLUSTER / "Dockerfile").read_text()
    *_, stateful_set = documents("kubernetes.yaml")
    user = stateful_set["spec"]["template"]["spec"]["securityContext"]["runAsUser"]
    assert f"useradd --uid {user} --create-home" in image and f"\nUSER {user}\n" in image


def test_each_container_keeps_its_data_in_a_volume_and_is_among_those_that_all_join():
    [compose] = documents("compose.yaml")
    for name in ("node1", "node2", "node3"):
        service = compose["services"][name]
        with mock.patch("socket.gethostname", return_value=service["hostname"]):
            config = config_of(["serve"], IMAGE_VARIABLES | service["environment"])
        assert config.peer_address in config.join and config.peer_address.host == name
        assert service["volumes"] == [f"{name}:{config.data_dir}"]
        assert service["ports"][0].endswith(f":{config.listen.port}")
        assert (service["restart"], config.if_removed) == ("on-failure", "exit")


def test_the_pods_find_each_other_and_are_probed_where_they_answer(tmp_path):
    *_, stateful_set = documents("kubernetes.yaml")
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for number in range(stateful_set["spec"]["replicas"]):
        pod = f"{stateful_set['metadata']['name']}-{number}"
        arguments = [each.replace("$(POD)", pod) for each in container["args"]]
        assert f"--tls-dir={mounts['tls']}" in arguments
        arguments = [each.replace(mounts["tls"], str(tmp_path)) for each in arguments]
        config = config_of(arguments, IMAGE_VARIABLES)
        assert config.peer_address in config.join and str(config.data_dir) == mounts["data"]
        assert config.peer_address.host.split(".")[1] == stateful_set["spec"]["serviceName"]
        assert config.if_removed == "idle"  # A StatefulSet restarts it whatever its exit code.
    probes = [container[f"{kind}Probe"]["grpc"] for kind in ("startup", "liveness", "readiness")]
    port = config.health_listen.port
    assert probes == [{"port": port}, {"port": port}, {"port": port, "service": READINESS}]
