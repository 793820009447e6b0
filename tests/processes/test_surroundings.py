"""A node under the limits, masks, locales and variables that real machines have."""

import resource
import socket
import stat
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import psutil
import pytest

import raftsched
from raftsched.addresses import LOOPBACK
from raftsched.local_cluster import LocalCluster


@contextmanager
def node_after(shell_commands, directory):
    cluster = LocalCluster(directory, nodes=1, partitions=2)
    [node] = cluster.nodes
    node.command = ["sh", "-c", f'{shell_commands}; exec "$@"', "sh", *node.command]
    with cluster, raftsched.Client(cluster.endpoints, tenant="default", timeout=30) as client:
        yield node, client


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.usefixtures("many_files")
def test_a_crowd_at_every_port_is_turned_away_before_storage_runs_short(tmp_path):
    with node_after("ulimit -Sn 256; ulimit -Hn 1024", tmp_path) as (node, client):
        process, port = psutil.Process(node.process.pid), int(node.address.rpartition(":")[2])
        assert process.rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
        client.submit("job", id="before")
        with ExitStack() as crowd:
            for each in [port, port + 1, port + 2] * 1100:
                crowd.enter_context(socket.create_connection((LOOPBACK, each)))
            for _ in range(80):  # enough for RocksDB to need new files
                client.submit("job", "x" * 250_000)
            assert 400 < process.num_fds() < 640
            probe = HTTPConnection(LOOPBACK, port + 2, timeout=30)
            crowd.callback(probe.close)
            probe.request("GET", "/healthz")
            assert probe.getresponse().status == 200
        with raftsched.Client(node.address, tenant="default", timeout=30) as newcomer:
            assert newcomer.get("before").id == "before"
    assert "replica stopped" not in node.log_path.read_text()


def test_nobody_else_can_read_a_new_or_an_old_directory_or_a_backup(tmp_path):
    def exposed(directory):
        paths = [directory, *directory.rglob("*")]
        return [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]

    (backup := tmp_path / "backup").mkdir(mode=0o755)
    with node_after("umask 022", tmp_path / "dev") as (node, client):
        client.submit("job", "secret", id="kept")
        client.back_up(backup)
    assert exposed(tmp_path / "dev") == exposed(backup) == []
    for path in [node.data_dir, *node.data_dir.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    with node_after("umask 022", tmp_path / "dev") as (node, client):
        assert client.get("kept").payload == "secret"
    assert exposed(tmp_path / "dev") == []


def test_a_configured_directory_that_is_not_ascii_works_under_the_c_locale(tmp_path):
    directory, config = tmp_path / "données", tmp_path / "node.yaml"
    config.write_text(f"data_dir: {directory}\n", encoding="utf-8")
    cluster = LocalCluster(tmp_path, nodes=1, partitions=1)
    [node] = cluster.nodes
    place = node.command.index("--data-dir")
    node.command[place : place + 2] = ["--config", str(config)]
    node.command = ["env", "LC_ALL=C", "PYTHONUTF8=0", *node.command]
    with cluster, raftsched.Client(cluster.endpoints, tenant="default", timeout=30) as client:
        client.submit("job")
    assert (directory / "state/1/CURRENT").exists()
