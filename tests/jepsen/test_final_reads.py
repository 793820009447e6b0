"""What the harness reads from a cluster that has healed."""

from types import SimpleNamespace

import raftsched
from jepsen.runner import read_all_finally


def test_children_that_are_made_after_the_first_listing_are_read_too():
    app, finals = raftsched.App(), []
    app.task(name="job")(lambda: None)
    with raftsched.testing.cluster(app) as cluster:

        def get_many(ids):
            cluster.advance(1)
            return cluster.client.get_many(ids)

        cluster.client.submit("job", id="wide", shards=2, delay=0.5)
        client = SimpleNamespace(list=cluster.client.list, get_many=get_many)
        read_all_finally(client, SimpleNamespace(record=finals.append), {"missing"}, settle_s=60)
    assert [each.task for each in finals] == ["missing", "wide", "wide~0000", "wide~0001"]
