"""The dashboard in Chromium, while a real cluster loses a node."""

from playwright.sync_api import expect

import raftsched
from raftsched import NewTask, State
from raftsched.local_cluster import LocalCluster


def test_actions_go_through_a_failover_and_the_lost_node_raises_an_alert(open_page, tmp_path):
    with (
        LocalCluster(tmp_path, nodes=3, partitions=1) as cluster,
        raftsched.Client(cluster.endpoints) as client,
    ):
        client.submit_many(NewTask("job", id=f"t{n}", delay=600) for n in range(40))
        leader = cluster.busiest_leader()
        [lost] = [node for node in client.cluster_status().nodes if node.address == leader.address]
        site = next(node for node in cluster.nodes if node is not leader).dashboard_url
        one, many = open_page(site, "default"), open_page(site, "default")
        one.visit("/task?id=t0")
        many.visit("/bulk?operation=cancel&id_prefix=t1")

        leader.kill()
        one.press_button("Pause t0")
        many.press_button("Cancel 11 tasks")
        expect(one.locator("h1 .badge")).to_have_text("paused")
        expect(many.locator("h1")).to_have_text("Cancelled 11 tasks")
        assert client.get("t0").state is State.PAUSED
        assert len(list(client.list(state=State.CANCELLED))) == 11

        one.visit("/")
        one.get_by_role("link", name=f"Node {lost.id}: lost").click(timeout=90_000)
        expect(one.locator(f"tr[data-key='{lost.id}']")).to_contain_text("unreachable")
