from benchmarks.large import measure
from raftsched.testing.virtual_loop import VirtualLoop


def test_an_idle_clusters_messages_follow_its_nodes_and_not_its_workers_or_partitions():
    rows, loop = [], VirtualLoop()
    try:
        loop.run_until_complete(measure(4, 20, [2], rows.append))
    finally:
        loop.dispose()
    alone, with_workers, _, busy = rows
    assert alone["by_type"] == {"PeerStatus": 4 * 3 * 10}
    assert with_workers["by_type"] == alone["by_type"]
    assert busy["by_type"]["RaftMessage"] >= 1
