"""Each committed row takes effect once and in its key's order, or is kept with its error."""

import json
import sqlite3
import sys
from concurrent.futures import Future
from datetime import timedelta

import psycopg
import pytest

import raftsched
from raftsched import limits
from raftsched.outbox import Relay

HOUR = timedelta(hours=1)


class Died(BaseException):
    pass


class Through:
    """A transport on which `send(call, request)` stands between a relay and the test cluster."""

    def __init__(self, cluster, send):
        self._cluster, self._send = cluster, send

    def send(self, method, request, timeout_s):
        answer = Future()
        try:
            answer.set_result(self._send(lambda: self._cluster.call(method, request)))
        except raftsched.RaftschedError as error:
            answer.set_exception(error)
        return answer


def relay_through(shop, cluster, send):
    return Relay(shop.url, raftsched.Client(transport=Through(cluster, send), timeout=0.1))


def deliver_and_die(shop, cluster):
    """The cluster stores the tasks, and the relay never hears of it."""

    def send(call):
        call()
        raise Died

    rows = shop.rows()
    with pytest.raises(Died):
        relay_through(shop, cluster, send).run_once()
    assert shop.rows() == rows


def age(shop, duration):
    us = duration // timedelta(microseconds=1)
    shop.execute(f"UPDATE raftsched_outbox SET created_us = created_us - {us}")


@pytest.fixture
def relay(shop, cluster):
    return Relay(shop.url, cluster.client)


@pytest.mark.parametrize(
    "options", [{}, {"retention": 1}, {"id": "a", "replace": True}, {"key": "k", "delay": 5}]
)
def test_a_row_sent_again_weeks_later_runs_once(shop, cluster, relay, note, ran, options):
    task_id = shop.commit(note.options(**options), 1)
    deliver_and_die(shop, cluster)
    cluster.advance(timedelta(days=28))
    if "retention" in options:
        assert cluster.client.get_many([task_id]) == {}
    assert relay.run_once() == 1
    cluster.advance(HOUR)
    assert (ran, shop.rows()) == ([1], 0)


@pytest.mark.parametrize("replace", [False, True])
def test_a_row_sent_again_undoes_no_cancel(shop, cluster, relay, note, ran, replace):
    shop.commit(note.options(id="a", delay=2 * HOUR, replace=replace), 1)
    deliver_and_die(shop, cluster)
    cluster.client.cancel("a")
    cluster.advance(HOUR)
    assert relay.run_once() == 1
    cluster.advance(3 * HOUR)
    assert (ran, shop.rows()) == ([], 0)


def test_a_stalled_relay_undoes_no_later_replacement(shop, cluster, relay, note, ran):
    debounced = note.options(id="a", replace=True, delay=2 * HOUR)
    shop.commit(debounced, "old")

    def stall(call):
        shop.commit(debounced, "new")
        assert relay.run_once() == 2
        cluster.advance(HOUR)
        return call()

    relay_through(shop, cluster, stall).run_once()
    cluster.advance(3 * HOUR)
    assert ran == ["new"]


def test_the_last_of_equal_replacements_wins(shop, cluster, relay, note, ran):
    for value in "ABA":
        shop.commit(note.options(id="a", replace=True), value)
    relay.run_once()
    cluster.advance()
    assert ran == ["A"]


def test_a_delay_counts_from_the_writing_and_may_be_repeated(shop, cluster, relay, note):
    later = note.options(id="later", delay=3 * HOUR)
    shop.commit(later, 1)
    shop.commit(note.options(id="overdue", delay=60), 2)
    age(shop, HOUR)
    shop.commit(later, 1)
    assert relay.run_once() == 3
    left = cluster.client.get("later").scheduled_time - cluster.now
    assert 2 * HOUR - timedelta(minutes=3) < left <= 2 * HOUR
    assert cluster.client.get("overdue").state == "QUEUED"


@pytest.mark.parametrize(
    "error", [raftsched.Unavailable("down"), raftsched.PermissionDenied("not this tenant")]
)
def test_an_outage_or_a_bad_token_refuses_no_row(shop, cluster, relay, note, ran, error):
    def fail(call):
        raise error

    shop.commit(note, 1)
    with pytest.raises(type(error)):
        relay_through(shop, cluster, fail).run_once()
    [row] = relay.failed_rows()
    assert not row.refused and error.message in row.error
    assert relay.drop(None) == []
    age(shop, HOUR)
    assert relay.run_once() == 1
    cluster.advance()
    assert ran == [1]


def test_a_row_over_a_quota_goes_once_there_is_room(shop, cluster, relay, note, ran):
    cluster.client.set_tenant("default", max_pending=1)
    for value in range(2):
        shop.commit(note.options(key="k"), value)
    with pytest.raises(raftsched.QuotaExceeded):
        relay.run_once()
    assert [row.refused for row in relay.failed_rows()] == [False]
    cluster.advance(60)
    assert relay.run_once() == 1
    cluster.advance()
    assert ran == [0, 1]


def test_a_row_that_commits_late_is_not_skipped(pg_shop, cluster, note, ran):
    relay = Relay(pg_shop.url, cluster.client)
    note.submit_in(slow := pg_shop.connect(), "first written")
    pg_shop.commit(note, "first committed")
    assert relay.run_once() == 1
    slow.commit()
    assert relay.run_once() == 1
    cluster.advance()
    assert sorted(ran) == ["first committed", "first written"]


@pytest.mark.parametrize("mend", ["retry", "drop"])
def test_a_refused_row_holds_back_only_its_key(shop, cluster, relay, note, ran, caplog, mend):
    shop.commit(note.options(key="k"), "before")
    bad_id = shop.commit(note.options(key="k", depends_on=["missing"]), "bad")
    shop.commit(note.options(key="k"), "after")
    shop.commit(note.options(key="other"), "other key")
    shop.commit(note.options(id="k"), "no key")
    assert relay.run_once() == 3
    shop.commit(note.options(key="k"), "long after")
    assert relay.run_once() == 0
    cluster.advance()
    assert sorted(ran) == ["before", "no key", "other key"]
    [row] = relay.failed_rows()
    assert (row.task_id, row.refused, row.held_back) == (bad_id, True, 2)
    assert "'missing'" in row.error and row.error in caplog.text

    ran.clear()
    note.options(id="missing").submit("found")
    assert getattr(relay, mend)([row.row, row.row + 1]) == [row.row]
    relay.run_once()
    cluster.advance()
    assert set(ran) == {"found", "after", "long after"} | ({"bad"} if mend == "retry" else set())
    assert shop.rows() == 0


def test_more_than_a_batch_behind_a_refused_row_blocks_no_other(shop, relay, note):
    connection = shop.connect()
    note.options(key="k", depends_on=["missing"]).submit_in(connection, 0)
    for value in range(1100):
        note.options(key="k").submit_in(connection, value)
    note.submit_in(connection, "other")
    connection.commit()
    assert relay.run_once() == 1


def test_a_row_waits_for_a_dependency_that_is_still_in_the_outbox(shop, cluster, relay, note, ran):
    shop.commit(note.options(id="first", depends_on=["missing"]), 1)
    shop.commit(note.options(depends_on=["first"]), 2)
    with pytest.raises(raftsched.NotFound):
        relay.run_once()
    assert [row.refused for row in relay.failed_rows()] == [True, False]
    note.options(id="missing").submit(0)
    relay.retry(None)
    assert relay.run_once() == 2
    cluster.advance(1)
    assert ran == [0, 1, 2]


def test_a_row_that_the_cluster_may_have_forgotten_waits_for_a_person(shop, relay, note):
    shop.commit(note, 1)
    age(shop, timedelta(microseconds=limits.OUTBOX_MEMORY_US))
    assert relay.run_once() == 0
    assert relay.failed_rows()[0].error.startswith("TOO_OLD")
    relay.retry(None)
    assert relay.run_once() == 1


def test_a_damaged_row_is_kept(shop, relay, note):
    shop.commit(note, 1)
    shop.execute("UPDATE raftsched_outbox SET request = 'nonsense'")
    shop.commit(note, 2)
    assert relay.run_once() == 1
    assert relay.failed_rows()[0].error.startswith("DAMAGED")


def test_large_rows_are_split_among_calls(shop, relay, note):
    for _ in range(20):
        shop.commit(note.options(key="k"), "x" * 250_000)
    assert relay.run_once() == 20


def test_each_row_goes_to_its_own_tenant(shop, cluster, relay):
    for tenant in ("a", "b"):
        connection, task = shop.connect(), raftsched.NewTask("t", {"of": tenant}, id="same")
        with raftsched.Client(tenant=tenant) as client:
            raftsched.outbox.submit_in(connection, client, task)
        connection.commit()
    assert relay.run_once() == 2
    for tenant in ("a", "b"):
        client = raftsched.Client(tenant=tenant, transport=Through(cluster, lambda call: call()))
        assert json.loads(client.get("same").raw_payload) == {"of": tenant}


def test_a_relay_on_a_serializable_connection_aborts_none_of_the_apps_transactions(
    pg_shop, cluster, note
):
    def connect():
        connection = pg_shop.connect()
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        return connection

    def sell_meanwhile(call):
        """The sale can be put before the price change, so both may commit."""
        try:
            with connect() as sale, connect() as price_change:
                sale.execute("SELECT * FROM prices")
                price_change.execute("UPDATE prices SET cents = 2")
                price_change.commit()
                sold.set_result(note.submit_in(sale, 2))
        except psycopg.Error as error:
            sold.set_exception(error)
        relay.stop()
        return call()

    pg_shop.execute("CREATE TABLE prices AS SELECT 1 AS cents")
    pg_shop.commit(note, 1)
    sold = Future()
    relay = Relay(connect, raftsched.Client(transport=Through(cluster, sell_meanwhile)))
    relay.run()
    assert pg_shop.execute("SELECT task_id FROM raftsched_outbox") == [(sold.result(),)]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has no autocommit attribute yet")
def test_a_relay_commits_on_a_sqlite_connection_without_autocommit(sqlite_shop, cluster, note):
    path = sqlite_shop.url.removeprefix("sqlite:///")
    sqlite_shop.commit(note, 1)
    assert Relay(lambda: sqlite3.connect(path, autocommit=False), cluster.client).run_once() == 1
    assert sqlite_shop.rows() == 0
