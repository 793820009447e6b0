"""`raftctl serve`: by hand, from a file, and what it refuses."""

import json
import re
import signal
import socket
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from raftsched.cli import main
from raftsched.local_cluster import LocalCluster, free_port
from raftsched.storage.interface import FORMAT_VERSION
from tests.processes.rig import RAFTCTL, ROOT, contents, python, raftctl, raftctl_json, until


def test_three_nodes_are_formed_by_hand_and_tell_of_a_lost_quorum(tmp_path):
    first = free_port(3)
    endpoints = ["--endpoints", f"127.0.0.1:{first}", "--call-timeout", "30s"]

    def serve(port):
        flags = ["--data-dir", tmp_path / str(port), "--listen", f"127.0.0.1:{port}"]
        return python(*RAFTCTL, "serve", *flags, "--join", f"127.0.0.1:{first + 1}")

    def status():
        return raftctl_json("cluster", "status", *endpoints)

    with ExitStack() as running:
        nodes = [running.enter_context(serve(first + 10 * n)) for n in range(3)]
        until(lambda: len(status()["nodes"]) == 3)
        assert status()["cluster_id"] is None
        formed = raftctl_json("cluster", "init", "--partitions", 3, *endpoints)
        assert formed["available"]
        assert [len(group["replicas"]) for group in formed["partitions"]] == [3, 3, 3]

        for node, stop_signal in zip(nodes[1:], (signal.SIGTERM, signal.SIGINT), strict=True):
            node.send_signal(stop_signal)
            _, log = node.communicate(timeout=30)
            assert node.returncode == 0
            assert all(re.match(r"\S+ \S+ (INFO|WARNING) ", line) for line in log.splitlines()), log
        until(lambda: not any(group["leader_node_id"] for group in status()["partitions"]))
        text, _ = raftctl("cluster", "status", *endpoints)
        assert "UNAVAILABLE" in text
        assert "1 of 3 nodes reachable" in text
        assert f"(127.0.0.1:{first + 11}) cannot be reached" in text


def refusal(data_dir, *flags, port=None):
    """The one line with which the node refuses to start."""
    listen = f"127.0.0.1:{port or free_port()}"
    stdout, stderr = raftctl("serve", "--data-dir", data_dir, "--listen", listen, *flags, code=1)
    [line] = (stdout + stderr).splitlines()
    return line


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The data directory of a one-node cluster."""
    with LocalCluster(tmp_path_factory.mktemp("stopped"), nodes=1, partitions=1) as cluster:
        return cluster.nodes[0].data_dir


@pytest.mark.parametrize(("offset", "flag"), [(0, "--listen"), (1, "--peer-listen")])
def test_a_port_in_use_is_named_and_nothing_is_made(tmp_path, offset, flag):
    port = free_port()
    with socket.create_server(("127.0.0.1", port + offset)):
        line = refusal(tmp_path / "data", port=port)
    assert f"{flag}: cannot listen on 127.0.0.1:{port + offset}: Address already in use" in line
    assert not contents(tmp_path)


def test_a_locked_directory_and_one_of_another_cluster_are_refused(tmp_path, stopped):
    with LocalCluster(tmp_path, nodes=1, partitions=1) as other:
        [node] = other.nodes
        assert "is locked: another node is using it" in refusal(node.data_dir)

        status = raftctl_json("cluster", "status", "--endpoints", node.address)
        before = contents(stopped)
        line = refusal(stopped, "--join", status["nodes"][0]["peer_address"])
        assert f"another cluster, {status['cluster_id']}" in line
        assert contents(stopped) == before
        after = raftctl_json("cluster", "status", "--endpoints", node.address)
        assert (after["available"], len(after["nodes"]), after["alarms"]) == (True, 1, [])


def test_a_directory_of_a_newer_format_is_refused_untouched(tmp_path):
    with LocalCluster(tmp_path, nodes=1, partitions=1) as cluster:
        data_dir = cluster.nodes[0].data_dir
    identity = data_dir / "identity.json"
    newer = json.loads(identity.read_text()) | {"format_version": FORMAT_VERSION + 1}
    identity.write_text(json.dumps(newer))
    before = contents(data_dir)
    assert f"has format {FORMAT_VERSION + 1}" in refusal(data_dir)
    assert contents(data_dir) == before


@pytest.mark.parametrize("folder", ["log", "transfers"])
def test_someone_elses_files_are_never_cleared_away(tmp_path, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "notes").write_text("mine")
    assert "holds data but no identity.json" in refusal(tmp_path)
    assert (tmp_path / folder / "notes").read_text() == "mine"


@pytest.fixture
def config_of(monkeypatch):
    """What `serve` would run with these arguments."""

    def parse(*arguments, **variables):
        configs = []
        monkeypatch.setattr("raftsched.server.run", configs.append)
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)], env=variables)
        return configs[0] if result.exit_code == 0 else result.stderr

    return parse


def test_the_example_configurations_make_one_cluster_on_loopback(config_of):
    configs = [config_of("--config", path) for path in sorted(ROOT.glob("cluster/node*.yaml"))]
    assert [str(config.listen) for config in configs] == [f"127.0.0.1:74{n}0" for n in range(3)]
    assert {config.join for config in configs} == {tuple(c.peer_address for c in configs)}
    assert len({config.data_dir for config in configs}) == 3


def test_a_flag_beats_a_variable_and_a_variable_the_file(config_of, tmp_path):
    (file := tmp_path / "node.yaml").write_text("\ufeffdata-dir: ~/data\r\nzone: no\r\n")
    config = config_of("--config", file, HOME=str(tmp_path))
    assert (config.data_dir, config.zone, config.listen.host) == (
        tmp_path / "data",
        "no",
        "127.0.0.1",
    )
    assert config_of("--config", file, RAFTSCHED_ZONE="variable").zone == "variable"
    assert config_of("--config", file, "--zone", "flag", RAFTSCHED_ZONE="variable").zone == "flag"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lisen: :7400", "'lisen' is not one of"),
        ("listen: 7400", "--listen must be HOST:PORT"),
        ("listen: :65535", "give --peer-listen"),
        ("peer_listen: :7400", "must differ from --listen"),
        ("join: [localhost]", "--join must be HOST:PORT"),
        ("advertise: localhost:7400", "without a port"),
        ("data_dir: again", "line 2"),
    ],
)
def test_a_bad_setting_is_named(config_of, tmp_path, setting, message):
    (file := tmp_path / "node.yaml").write_text(f"data_dir: data\n{setting}\n")
    assert message in config_of("--config", file)
