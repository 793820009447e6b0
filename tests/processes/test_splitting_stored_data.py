"""A real node splits what release 0.1.0 stored, and finishes its work."""

import grpc

import raftsched
from jepsen.simulator.audit import audit
from raftsched.v1.membership_service_pb2 import ConfigureClusterRequest
from raftsched.v1.membership_service_pb2_grpc import MembershipServiceStub
from tests.compatibility.sample import node_on, worker_of
from tests.compatibility.test_stored_data import stored_in, unpacked
from tests.processes.rig import until


def test_data_of_format_1_is_split_and_its_backup_restores(tmp_path):
    sample = unpacked(1, tmp_path)
    with (
        node_on(sample / "data") as node,
        raftsched.Client(node.address, tenant="busy", timeout=60) as client,
        grpc.insecure_channel(node.address) as channel,
    ):
        until(lambda: client.cluster_status().format_version >= 2)
        MembershipServiceStub(channel).ConfigureCluster(ConfigureClusterRequest(partitions=5))
        until(lambda: len(client.cluster_status().partitions) == 5)
        with worker_of(node.address, "busy"):
            assert client.wait("wide", timeout=60).result == list(range(300))
            assert [client.wait(f"after{n}", timeout=60).result for n in range(4)] == [0] * 4
        client.back_up(sample / "again")
    for group in range(1, 6):
        assert list(audit(stored_in(sample / "again", group))) == []
    with (
        node_on(sample / "new") as node,
        raftsched.Client(node.address, tenant="busy", timeout=60) as client,
    ):
        client.restore(sample / "again")
        assert [client.get(f"after{n}").result for n in range(4)] == [0] * 4
