"""Copies of a data directory, on real processes and RocksDB."""

import shutil
import signal

import raftsched
from raftsched.local_cluster import LocalCluster, LocalNode, free_port
from tests.processes.rig import until


def test_a_copy_stops_beside_its_original_and_is_rebuilt_in_its_place(tmp_path):
    with (
        LocalCluster(tmp_path, nodes=3, partitions=1) as cluster,
        raftsched.Client(cluster.endpoints, timeout=60) as client,
    ):
        zero, one, two = cluster.nodes
        zero.process.send_signal(signal.SIGSTOP)
        old = shutil.copytree(zero.data_dir, tmp_path / "old")
        zero.process.send_signal(signal.SIGCONT)

        # The copy is not told where the original is.
        join = one.command[one.command.index("--join") + 1].split(",")[1:]
        twin = LocalNode(shutil.copytree(old, tmp_path / "twin"), free_port(), join)
        twin.start()
        try:
            assert twin.process.wait(60) == 1
        finally:
            twin.kill()
        assert "is already running at" in twin.last_words() and zero.is_running

        client.submit("later", id="first", delay=3600)
        verified = client.verify_cluster()
        assert verified.consistent
        until(lambda: min(applied_as_seen_by(two)) >= verified.groups[1].index)
        two.kill()
        client.submit("later", id="acknowledged", delay=3600)
        zero.kill()
        one.kill()
        shutil.rmtree(zero.data_dir)
        old.rename(zero.data_dir)
        zero.start()
        two.start()
        until(lambda: "is an old copy" in zero.log_path.read_text())
        one.start()
        until(lambda: zero.log_path.read_text().count("installed a checkpoint") == 2)
        assert client.get("acknowledged").id == "acknowledged"


def applied_as_seen_by(node):
    with raftsched.Client(node.address, timeout=60) as client:
        return {replica.applied_index for replica in client.cluster_status().partitions[0].replicas}
