"""`raftctl dev`."""

import os
import signal
import socket
from contextlib import contextmanager

import pytest

import raftsched
from raftsched.local_cluster import free_port
from tests.processes.rig import RAFTCTL, contents, descendants, is_gone, python, raftctl, until


@contextmanager
def dev(data_dir, nodes, stop_signal=signal.SIGINT):
    """Yields a client. After the block, the signal must end every process."""
    flags = ["--nodes", nodes, "--data-dir", data_dir, "--port", free_port(nodes)]
    with python(*RAFTCTL, "dev", *flags) as process:
        line = process.stdout.readline()
        assert line.startswith("export RAFTSCHED_ENDPOINTS="), process.stderr.read()
        started = descendants(process)
        assert len(started) == nodes
        with raftsched.Client(line.strip().partition("=")[2]) as client:
            yield client
        os.killpg(process.pid, stop_signal)
        _, stderr = process.communicate(timeout=60)
    if stop_signal is signal.SIGKILL:
        until(lambda: all(map(is_gone, started)))
    else:
        assert (process.returncode, all(map(is_gone, started))) == (0, True), stderr


@pytest.mark.parametrize(
    ("leaders", "stop_signal"),
    [([6], signal.SIGKILL), ([1, 1, 1, 1, 2], signal.SIGTERM)],
    ids=["one", "five"],
)
def test_leaders_are_even_and_no_node_outlives_the_command(tmp_path, leaders, stop_signal):
    with dev(tmp_path, len(leaders), stop_signal) as client:
        assert client.cluster_status().available
        until(lambda: sorted(node.leaders for node in client.cluster_status().nodes) == leaders)


def test_after_ctrl_c_three_nodes_go_on_from_their_data_on_other_ports(tmp_path):
    with dev(tmp_path, 3) as client:
        until(lambda: [node.leaders for node in client.cluster_status().nodes] == [2, 2, 2])
        cluster_id = client.cluster_status().cluster_id
        client.submit("later", {"n": 1}, id="kept", delay=3600)
    with dev(tmp_path, 3) as client:
        assert client.cluster_status().cluster_id == cluster_id
        assert client.get("kept").payload == {"n": 1}
    flags = ["--data-dir", tmp_path, "--port", free_port(5)]
    assert "use --nodes 3" in raftctl("dev", "--nodes", 1, *flags, code=1)[1]


def test_one_node_grows_into_a_cluster_that_later_runs_go_on_from(tmp_path):
    with dev(tmp_path, 1) as client:
        client.submit("later", {"n": 1}, id="kept", delay=3600)
    with dev(tmp_path, 3) as client:
        client.wait_until_settled(60, nodes=3)
        client.wait_for_plan(client.configure_cluster(replicas=3), 60)
    with dev(tmp_path, 3) as client:
        assert [node.replicas for node in client.wait_until_settled(60).nodes] == [6, 6, 6]
        assert client.get("kept").payload == {"n": 1}


def test_a_port_in_use_is_named_and_nothing_is_made(tmp_path):
    port = free_port(3)
    with socket.create_server(("127.0.0.1", port + 21)):
        _, stderr = raftctl("dev", "--data-dir", tmp_path / "data", "--port", port, code=1)
    assert stderr.endswith(f"cannot listen on 127.0.0.1:{port + 21}: Address already in use\n")
    assert not contents(tmp_path)


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (file := tmp_path / "file").touch()
    _, stderr = raftctl("dev", "--data-dir", file / "data", "--port", free_port(3), code=1)
    assert stderr == f"Error: cannot use {file / 'data'}: Not a directory\n"
