import pytest

from raftsched.v1.cluster_service_pb2 import GetClusterStatusResponse
from tests.client.scripted import ScriptedNode


def test_a_preview_shows_the_policy_and_changes_nothing(raftctl, client):
    flags = "--move-rate 10MB/s --replace-dead-after 1h --no-auto-rebalance --dry-run"
    before = client.cluster_status().policy
    assert raftctl.json(f"cluster configure {flags}")["policy"] == {
        "replicas": 1,
        "auto_rebalance": False,
        "replace_dead_after_s": 3600,
        "move_bytes_per_s": 10_000_000,
        "auto_split": True,
        "split_above_bytes": 16 << 30,
    }
    assert client.cluster_status().policy == before
    assert "replaced by hand" in raftctl("cluster configure --replace-dead-after never").stderr


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("cluster configure --replicas 3", 1, "add a node first"),
        ("cluster configure --replicas 2", 2, "not one of"),
        ("cluster configure --move-rate 64", 2, "from 1 MiB"),
        ("cluster configure --move-rate fast", 2, "not a size"),
        ("cluster configure --replace-dead-after 1s", 2, "from 10 s"),
        ("cluster wait --nodes 2 --timeout 300ms", 1, "only 1 nodes"),
        ("node drain {address}", 1, "add a node first"),
        ("node remove {address} --yes", 1, "add a node first"),
        ("node remove nobody --yes", 1, "there is no node 'nobody'"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(raftctl, client, line, code, message):
    [node] = client.wait_until_settled(30).nodes
    assert message in raftctl(line.format(address=node.address), code=code).stderr


def test_an_address_that_two_nodes_have_had_names_neither(raftctl):
    nodes = [{"id": name, "peer_address": "host:1"} for name in ("old", "new")]
    with ScriptedNode(lambda _: GetClusterStatusResponse(status={"nodes": nodes})) as node:
        result = raftctl("node remove host:1 --yes --endpoints", node.endpoint, code=1)
    assert "old and new have both had the address" in result.stderr
