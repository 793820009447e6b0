"""`raftctl serve --processes`: several nodes under one command, directory and address."""

import socket
from contextlib import closing, contextmanager
from urllib.request import urlopen

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from raftsched import Client
from raftsched.addresses import Address
from raftsched.cli import main
from raftsched.core.catalog.cluster_map import Member, found_cluster, without
from raftsched.errors import FailedPrecondition
from raftsched.gateway.transport.service_metrics import joined
from raftsched.local_cluster import free_port
from raftsched.node.identity import Identity, node_name
from raftsched.server import ServerConfig
from raftsched.service import layout
from raftsched.storage.data_directory import DataDirectory
from tests.processes.rig import RAFTCTL, descendants, is_gone, python, until


def answering_nodes(address):
    """Which nodes 30 new connections reach. They miss one of two once in 500 million runs."""
    reached = set()
    for _ in range(30):
        with Client(address, timeout=30) as client:
            reached.add(client.cluster_status().node_id)
    return reached


def process_in(supervisor, directory):
    lock = str(directory / "lock")
    return next(c for c in descendants(supervisor) if lock in (f.path for f in c.open_files()))


def samples(page, name):
    families = text_string_to_metric_families(page.decode())
    return {s.labels["process"]: s.value for f in families for s in f.samples if s.name == name}


def test_a_node_grows_into_a_service_that_outlives_a_process_and_shrinks_again(tmp_path):
    port = free_port(2)
    address = f"127.0.0.1:{port}"
    flags = ["serve", "--data-dir", str(tmp_path), "--listen", address, "--processes"]

    @contextmanager
    def serving(processes):
        with (
            python(*RAFTCTL, *flags, processes) as supervisor,
            Client(address, timeout=60) as client,
        ):
            yield supervisor, client

    with serving("1") as (node, client):
        first = client.init_cluster(partitions=2).node_id
        ids = [client.submit("kept", id=f"task-{n}", delay=3600).id for n in range(10)]
        node.terminate()
        assert node.wait(30) == 0

    with serving("2") as (supervisor, client):
        status = client.wait_until_settled(60, nodes=2)
        (second,) = {node.id for node in status.nodes} - {first}
        until(lambda: [node.replicas for node in client.cluster_status().nodes] == [1, 1])
        assert answering_nodes(address) == {first, second}
        with urlopen(f"http://127.0.0.1:{port + 2}/metrics") as page:
            assert samples(page.read(), "raftsched_ready") == {"1": 1, "2": 1}

        process_in(supervisor, tmp_path).kill()
        assert second in answering_nodes(address)
        assert [client.get(id).id for id in ids] == ids

        client.wait_until_settled(60, nodes=2)
        children = descendants(supervisor)
        supervisor.kill()
        until(lambda: all(map(is_gone, children)))

    with pytest.raises(FailedPrecondition, match=f"--processes 2; .* for {second}"):
        layout.check_directories(tmp_path, 1)

    with serving("2") as (supervisor, client):
        client.wait_until_settled(60, nodes=2)
        leaving = process_in(supervisor, tmp_path / "process-2")
        client.wait_for_plan(client.remove_node(second), 60)
        until(lambda: is_gone(leaving))
        assert [client.get(id).id for id in ids] == ids
        supervisor.terminate()
        _, log = supervisor.communicate(timeout=30)
        assert supervisor.returncode == 0
        assert "[1] stopping" in log and "restarting" not in log
    layout.check_directories(tmp_path, 1)


def configs_at(port, data_dir):
    listen, peer, http = (Address("127.0.0.1", port + n) for n in range(3))
    service = ServerConfig(data_dir, listen, peer, listen, peer, "zone", http_listen=http)
    return layout.configs_of(service, 2)


def test_a_service_shares_its_ports_with_no_other_server(tmp_path):
    configs = configs_at(port := free_port(2), tmp_path)
    # The first service has yet to listen, as when two start at the same moment.
    taken = pytest.raises(FailedPrecondition, match=f"--listen: .*{port}: Address already in use")
    with layout.claiming_ports(configs), taken, layout.claiming_ports(configs):
        pass
    taken = pytest.raises(FailedPrecondition, match=f"process 2: .*{port + 14}")
    other = socket.create_server(("127.0.0.1", port + 14), reuse_port=True)
    with other, taken, layout.claiming_ports(configs):
        pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--processes", "0"], "--processes"),
        (["--processes", "2", "--listen", ":65530"], "needs ports past 65535"),
        (
            ["--processes", "2", "--health-listen", ":7411"],
            "and process 2 would both use port 7411",
        ),
    ],
)
def test_ports_that_cannot_work_are_refused_before_the_disk_is_touched(tmp_path, flags, message):
    result = CliRunner().invoke(main, ["serve", "--data-dir", str(tmp_path / "data"), *flags])
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "data").exists()


def test_fewer_processes_are_refused_until_the_others_know_that_the_rest_were_removed(tmp_path):
    def save(directory, node, cluster_map):
        with closing(DataDirectory(directory)) as disk:
            Identity(node, cluster_map).save(disk)

    cluster_map = found_cluster("c", 0, [Member(n, "z", f"h:{n}") for n in (1, 2, 3)], 2, 1)
    for node, name in enumerate([".", "process-2", "process-3"], 1):
        save(tmp_path / name, node, cluster_map)
    with pytest.raises(FailedPrecondition, match=f"--processes 3; .* for {node_name(3)}$"):
        layout.check_directories(tmp_path, 2)
    save(tmp_path / "process-2", 2, without(cluster_map, [3]))
    layout.check_directories(tmp_path, 2)


def test_a_directory_in_use_is_refused_before_a_further_process_starts_in_it(tmp_path):
    with closing(DataDirectory(tmp_path)), pytest.raises(FailedPrecondition, match="is locked"):
        layout.check_directories(tmp_path, 2)


def test_a_damaged_process_is_named_with_the_files_that_are_its_own(tmp_path):
    (tmp_path / "identity.json").write_text("{")
    with pytest.raises(FailedPrecondition, match=r"process 1, .* but the process-N .* damaged"):
        layout.check_directories(tmp_path, 2)


def test_a_scrape_tells_the_processes_apart_and_shows_which_is_silent():
    page = "# HELP jobs_total Jobs.\n# TYPE jobs_total counter\njobs_total {}\n"
    together = joined([page.format(5), None, page.format(7)])
    assert samples(together, "jobs_total") == {"1": 5, "3": 7}
    assert samples(together, "raftsched_process_up") == {"1": 1, "2": 0, "3": 1}
    assert together.count(b"# TYPE jobs_total counter") == 1
