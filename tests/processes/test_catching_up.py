"""A node that is behind, damaged or wiped gets its data from the others, on real RocksDB."""

import shutil
from random import Random

import raftsched
from raftsched import limits
from raftsched.local_cluster import LocalCluster
from raftsched.node.replication.compaction import LAGGING_ALLOWANCE, MAX_USUAL_LOG_BYTES
from tests.processes.rig import until


def is_whole(client):
    status = client.cluster_status()
    roles = [r.role for group in [status.catalog, *status.partitions] for r in group.replicas]
    return not status.alarms and set(roles) == {"leader", "follower"}


def test_a_node_behind_the_log_catches_up_from_a_checkpoint(tmp_path):
    size, random = limits.MAX_PAYLOAD_BYTES, Random(1)
    count = (LAGGING_ALLOWANCE + 1) * MAX_USUAL_LOG_BYTES // size
    payloads = {f"t{n}": random.randbytes(size) for n in range(count)}
    with (
        LocalCluster(tmp_path, nodes=3, partitions=1) as cluster,
        raftsched.Client(cluster.endpoints, timeout=60) as client,
    ):
        laggard = cluster.busiest_leader()
        laggard.kill()
        client.submit_many(
            raftsched.NewTask("big", payload, id=id, delay=3600) for id, payload in payloads.items()
        )
        laggard.start()
        until(lambda: "installed a checkpoint" in laggard.log_path.read_text())
        until(lambda: is_whole(client))
        assert client.verify_cluster().consistent

        # Alone, and after another crash, it can answer only from its own disk.
        for node in cluster.nodes:
            node.kill()
        laggard.start()
        with raftsched.Client(laggard.address, timeout=60) as alone:
            first = alone.get("t0", stale=True)
        assert first.raw_payload == payloads["t0"]


def test_a_damaged_replica_and_a_wiped_node_are_rebuilt(cluster, client):
    ids = [f"t{n}" for n in range(100)]
    client.submit_many(raftsched.NewTask("later", id=id, delay=3600) for id in ids)
    damaged, wiped, _ = cluster.nodes

    damaged.kill()
    (damaged.data_dir / "state/1/CURRENT").write_bytes(b"garbage")
    damaged.start()
    until(lambda: "building a new replica" in damaged.log_path.read_text())
    until(lambda: is_whole(client))

    # Once status calls the cluster whole, it must bear the next loss at once.
    before = {node.address: node.id for node in client.cluster_status().nodes}
    wiped.kill()
    shutil.rmtree(wiped.data_dir)
    wiped.start()
    until(lambda: "joined" in wiped.log_path.read_text().rpartition(" serving ")[2])
    until(lambda: is_whole(client))
    after = {node.address: node.id for node in client.cluster_status().nodes if node.member}
    assert [address for address in before if before[address] != after[address]] == [wiped.address]
    assert client.verify_cluster().consistent
    assert client.states(ids).keys() == set(ids)
