from benchmarks.large import measure
from raftsched.testing.virtual_loop import VirtualLoop


def test_an_idle_clusters_messages_follow_its_nodes_and_workers_and_not_its_partitions():
    rows, loop = [], VirtualLoop()
    try:
        loop.run_until_complete(measure(4, 16, [2], rows.append))
    finally:
        loop.dispose()
    alone, with_workers, busy = rows
    assert alone["by_type"]["PeerStatus"] >= 4 * 3 * 10
    assert "Renew" not in with_workers["by_type"]
    assert with_workers["by_type"]["Heartbeats"] == 2 * 3
    assert busy["by_type"]["RaftMessage"] >= 1
