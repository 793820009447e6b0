import re

import pytest

from raftsched import Client
from raftsched.local_cluster import LocalCluster
from raftsched.v1.cluster_service_pb2 import GetClusterStatusResponse
from tests.client.scripted import ScriptedNode


def test_partitions_are_split_one_by_one_and_to_a_number(raftctl, tmp_path, monkeypatch):
    with LocalCluster(tmp_path, 1, partitions=1) as cluster, Client(cluster.endpoints) as client:
        monkeypatch.setenv("RAFTSCHED_ENDPOINTS", cluster.endpoints)
        ids = sorted(client.submit("t", id=f"t{n}", delay=3600).id for n in range(40))

        def slots():
            return [(p["first_slot"], p["last_slot"]) for p in raftctl.json("partition list")]

        preview = raftctl("partition split 1 --dry-run")
        assert re.search(r"1 +2 +2048-4095", preview.stdout)
        assert "1 partition would be added. Nothing was changed." in preview.stderr
        assert slots() == [(0, 4095)]
        assert "has been split" in raftctl("partition split 1").stderr
        assert slots() == [(0, 2047), (2048, 4095)]
        plan = raftctl.json("cluster configure --partitions 4 --no-wait")
        assert [each["new_partition"] for each in plan["splits"]] == [3, 4]
        raftctl("cluster wait")
        assert slots() == [(0, 1023), (2048, 3071), (1024, 2047), (3072, 4095)]
        assert "cannot be merged" in raftctl("cluster configure --partitions 3", code=1).stderr
        assert [task.id for task in client.list()] == ids


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("partition split 0", 2, "not in the range"),
        ("partition split 99", 1, "there is no partition 99"),
        ("cluster configure --partitions 4097", 2, "not in the range"),
        ("cluster configure --split-above 16", 2, "from 1,048,576"),
        ("cluster configure --split-above big", 2, "not a size"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(raftctl, client, line, code, message):
    assert message in raftctl(line, code=code).stderr


def test_status_shows_progress_and_a_hot_key_and_a_split_of_it_needs_consent(raftctl):
    hot = {"tenant": "shop", "key": "acme", "percent": 91}
    status = {
        "cluster_id": "c",
        "partitions": [{"id": 1, "stored_bytes": 3 << 29, "hot_key": hot}],
        "splits": [{"partition": 1, "new_partition": 2, "stage": "copying", "copied_percent": 40}],
    }
    with ScriptedNode(lambda _: GetClusterStatusResponse(status=status)) as node:
        text = raftctl("cluster status --endpoints", node.endpoint).stdout
        refusal = raftctl("partition split 1 --endpoints", node.endpoint, code=1).stderr
    assert "copying 40%" in text and "1.5 GiB" in text
    for each in text, refusal:
        assert "Partition 1 is hot because the key 'acme' of tenant 'shop' has 91%" in each
    assert "--yes" in refusal
