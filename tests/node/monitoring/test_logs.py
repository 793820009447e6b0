"""What handlers write, as the cluster keeps it."""

import logging
from datetime import timedelta

import pytest

import raftsched
from jepsen.simulator.audit import audit
from raftsched import limits
from raftsched.storage import keys

logger = logging.getLogger("shop")


@pytest.fixture
def cluster(caplog):
    caplog.set_level(logging.INFO, "shop")
    app = raftsched.App()

    @app.task
    def job(text="hello", fails=0):
        context = raftsched.context()
        logger.info("attempt %d", context.attempt)
        logger.debug("below the level")
        print(f"{text} from shard {context.shard_index}")
        if context.attempt <= fails:
            raise ValueError("card Declined")

    with raftsched.testing.cluster(app) as cluster:
        cluster.client.set_queue("default", max_attempts=2, retention=3600)
        cluster.store = cluster._machine.node.replicas.running(1).store
        yield cluster
        assert list(audit(dict(cluster.store.freeze()))) == []


def texts(cluster, id, **search):
    return [(log.task_id, log.text) for log in cluster.client.logs(id, **search)]


def test_each_attempt_has_its_own_output_and_traceback(cluster):
    cluster.client.submit("job", {"fails": 1}, id="t")
    cluster.advance(60)
    first, second = cluster.client.logs("t")
    assert first.text == "INFO shop: attempt 1\nhello from shard 0\n"
    assert second.text == "INFO shop: attempt 2\nhello from shard 0\n"
    assert 'raise ValueError("card Declined")' in first.attempt.error
    assert second.attempt.outcome is raftsched.Outcome.SUCCEEDED


def test_long_output_keeps_its_start_and_its_end(cluster):
    cluster.client.submit("job", {"text": "é" * 100_000}, id="t")
    cluster.advance()
    [log] = cluster.client.logs("t")
    assert limits.MAX_LOG_BYTES - 100 < len(log.text.encode()) <= limits.MAX_LOG_BYTES
    assert log.text.startswith("INFO shop") and log.text.endswith("é from shard 0\n")
    assert "bytes left out]" in log.text


def test_a_search_covers_a_parents_children_and_errors_in_any_letter_case(cluster):
    cluster.client.submit("job", {"fails": 1}, id="t", shards=3)
    cluster.client.submit("job", id="t2")
    cluster.advance(60)
    assert texts(cluster, "t", search="SHARD 1") == [("t~0001", "hello from shard 1\n")] * 2
    assert [id for id, _ in texts(cluster, "t", search="declined")] == [
        "t~0000",
        "t~0001",
        "t~0002",
    ]
    assert texts(cluster, "t", search=".*") == []


def test_a_search_covers_the_runs_of_a_schedule_over_many_pages(cluster):
    cluster.client.put_schedule("tick", "job", {"text": "x" * 15_000}, every=1, jitter=0)
    cluster.advance(150)
    runs = [run.task.id for run in cluster.client.schedule_runs("tick")]
    assert len(runs) >= 150
    assert [id for id, _ in texts(cluster, "tick", search="shard")] == runs


def test_logs_go_with_their_task(cluster):
    for id, fails in ("swept", 0), ("purged", 2):
        cluster.client.submit("job", {"fails": fails}, id=id)
    cluster.advance(60)
    assert len(list(cluster.store.scan(keys.LOGS, keys.end_of(keys.LOGS)))) == 3
    cluster.client.purge_dead_letters(["purged"])
    for _ in range(3):
        cluster.advance(timedelta(hours=1))
    assert list(cluster.store.scan(keys.LOGS, keys.end_of(keys.LOGS))) == []


def test_the_logs_of_an_unknown_task_are_not_found(cluster):
    with pytest.raises(raftsched.NotFound):
        texts(cluster, "nothing")


def test_a_schedule_without_runs_has_no_logs(cluster):
    cluster.client.put_schedule("yearly", "job", cron="@yearly")
    assert texts(cluster, "yearly") == []


def test_a_loggers_filter_applies_to_what_is_kept(cluster, monkeypatch):
    def redact(record):
        record.msg, record.args = "redacted", ()
        return True

    monkeypatch.setattr(logger, "filters", [redact])
    cluster.client.submit("job", id="t")
    cluster.advance()
    assert texts(cluster, "t") == [("t", "INFO shop: redacted\nhello from shard 0\n")]
