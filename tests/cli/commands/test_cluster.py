import re

from raftsched.v1.cluster_service_pb2 import GetClusterStatusResponse
from tests.client.scripted import ScriptedNode


def test_the_cluster_its_nodes_and_its_partitions_agree(raftctl, client):
    status = raftctl.json("cluster status")
    assert status["available"]
    assert raftctl.json("cluster init")["cluster_id"] == status["cluster_id"]
    [node] = raftctl.json("node list")
    assert {group["leader_node_id"] for group in raftctl.json("partition list")} == {node["id"]}
    assert raftctl.json("partition transfer 1", node["address"])["leader_node_id"] == node["id"]
    assert "available, 1 of 1 nodes reachable" in raftctl("cluster status").stdout


def status_text(raftctl, **status):
    with ScriptedNode(lambda _: GetClusterStatusResponse(status=status)) as node:
        return raftctl("cluster status --endpoints", node.endpoint).stdout


def test_status_before_init_says_what_to_do(raftctl):
    text = status_text(raftctl, node_id="n1", nodes=[{"id": "n1", "zone": "attic"}])
    assert "raftctl cluster init" in text
    assert "attic" in text


def test_status_without_quorum_says_what_is_missing(raftctl):
    nodes = [{"id": f"n{i}", "member": True, "reachable": i == 1} for i in (1, 2, 3)]
    text = status_text(
        raftctl, cluster_id="c", nodes=nodes, catalog={}, partitions=[{"id": 1}], alarms=["skew"]
    )
    assert "UNAVAILABLE: 2 of 2 groups have no leader, 1 of 3 nodes reachable" in text
    assert re.search("^Alarm: +skew", text, re.MULTILINE)
