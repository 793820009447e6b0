"""A schedule's history, read from its end."""

from datetime import timedelta

import pytest

from raftsched import limits
from tests.node.leader.schedules.conftest import START


@pytest.mark.parametrize("page_size", [1, 7, 1000])
def test_newest_first_is_the_history_reversed(cluster, client, monkeypatch, page_size):
    # Shards lie between the runs in the store, and so do the ticks of the pause.
    client.put_schedule("s", "job", every=1, shards=2, jitter=0)
    client.put_schedule("r", "job", every=10)
    cluster.advance(10.5)
    client.pause_schedule("s")
    client.trigger_schedule("s")
    cluster.advance(5)
    client.resume_schedule("s")
    cluster.advance(5)
    monkeypatch.setattr(limits, "MAX_PAGE_SIZE", page_size)
    for since in None, START + timedelta(seconds=8):
        history = list(client.schedule_runs("s", since=since))
        assert any(run.skip_reason for run in history) and len(history) > 7
        latest = client.schedule_runs("s", since=since, newest_first=True)
        assert [(run.tick_time, run.cause) for run in latest] == [
            (run.tick_time, run.cause) for run in reversed(history)
        ]
