"""How a tenant's quotas bear on a worker that starts with declared schedules."""

import pytest

import raftsched
from raftsched.worker.declarations import Release


def app_with(*schedules, name):
    app = raftsched.App(name=name)
    report = app.task(name="report")(lambda: None)
    for schedule in schedules:
        app.schedule(schedule, cron="0 1 * * *")(report)
    return app


@pytest.mark.parametrize("name", [None, "shop"])
def test_a_quota_stops_a_new_release_but_not_one_that_would_put_nothing(name):
    with raftsched.testing.cluster() as cluster:
        client = cluster.client

        def start(*schedules):
            Release(client, app_with(*schedules, name=name)).start()

        start("old")
        start("new")
        client.delete_schedule("old")
        client.set_tenant("default", max_schedules=1)
        cluster.advance(5)

        start("old")
        with pytest.raises(raftsched.QuotaExceeded):
            start("newer")
        assert [each.name for each in client.schedules()] == ["new"]

        # The refused release superseded nothing, so the one in force still puts its schedule.
        client.delete_schedule("new")
        cluster.advance(5)
        start("new")
        assert [each.name for each in client.schedules()] == ["new"]
