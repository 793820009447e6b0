"""The files in cluster/ ask only for what raftctl has."""

import re
import shlex
from unittest import mock

from click.testing import CliRunner
from ruamel.yaml import YAML

from raftsched.cli import main
from raftsched.gateway.health import READINESS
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


def test_each_container_keeps_its_data_in_a_volume_and_is_among_those_that_all_join():
    [compose] = documents("compose.yaml")
    for name in ("node1", "node2", "node3"):
        service = compose["services"][name]
        with mock.patch("socket.gethostname", return_value=service["hostname"]):
            config = config_of(["serve"], IMAGE_VARIABLES | service["environment"])
        assert config.peer_address in config.join and config.peer_address.host == name
        assert service["volumes"] == [f"{name}:{config.data_dir}"]
        assert service["ports"][0].endswith(f":{config.listen.port}")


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
    probes = [container[f"{kind}Probe"]["grpc"] for kind in ("startup", "liveness", "readiness")]
    port = config.health_listen.port
    assert probes == [{"port": port}, {"port": port}, {"port": port, "service": READINESS}]
