"""The tutorial and docs/guides/: their commands print what they show, and their own tests pass."""

import importlib
import itertools
import re
import sys
from datetime import timedelta

import pytest

import raftsched
from raftsched.local_cluster import LocalCluster
from tests.docs.runbook import Runbook, blocks_of, file_named_in, installs
from tests.processes.rig import ROOT

TUTORIAL = "docs/tutorial.md"
PAYMENT = "docs/guides/retry-a-payment.md"
REMINDER = "docs/guides/send-a-reminder.md"
CRONTAB = "docs/guides/replace-a-crontab.md"
PARTNER = "docs/guides/limit-api-calls.md"
TRANSACTION = "docs/guides/submit-with-a-transaction.md"
BULK = "docs/guides/index-in-bulk.md"
ORDER = "docs/guides/take-an-order.md"
LEDGER = "docs/guides/keep-a-ledger.md"
WALKTHROUGHS = {LEDGER, BULK, TUTORIAL, ORDER, PAYMENT, REMINDER, CRONTAB, PARTNER, TRANSACTION}

# What differs from run to run: times, generated ids, ports and measured durations.
VARYING = re.compile(r"\d[\d-]+T[\d:]+(Z|-\w+)|\b[0-9a-f]{8,}\b|:\d{4,5}\b|\b\d+ms\b|\d+\.\d s\b")


def shows(shown, printed):
    """Whether a page's output is what was printed. In a page, `...` stands for any text."""

    def steady(text):
        return " ".join(VARYING.sub("?", text).split())

    parts = [re.escape(part.strip()) for part in steady(shown).split("...")]
    return re.search(".*".join(parts), steady(printed)) is not None


def follow(page, book):
    """Save the page's files, type its commands, and compare each `text` block with their output."""
    printed = ""
    for heading, language, block in blocks_of(ROOT / page):
        if name := file_named_in(block):
            (book.directory / name).write_text(block)
        elif language == "text":
            assert shows(block, printed), f"under {heading!r}, the commands printed:\n{printed}"
        elif not installs(block):
            assert language == "sh", f"a block under {heading!r} names no file"
            printed = book.type(block)
            assert "Traceback" not in printed


def test_output_that_differs_in_more_than_its_times_and_ids_is_noticed():
    shown = "74b9f1bb39  SUCCEEDED  2026-12-31T05:34:23Z  1\n...\ndone\n"
    assert shows(shown, "0bda8b1a13 SUCCEEDED 2030-01-01T00:00:00Z 1\nmore\ndone\n")
    assert not shows(shown, "0bda8b1a13 FAILED 2030-01-01T00:00:00Z 1\nmore\ndone\n")
    assert not shows(shown, "0bda8b1a13 SUCCEEDED 2030-01-01T00:00:00Z 2\nmore\ndone\n")
    assert not shows(shown, "0bda8b1a13 SUCCEEDED 2030-01-01T00:00:00Z 1\n")


def test_the_tutorial_prints_what_it_shows(tmp_path):
    with Runbook(tmp_path) as book:
        follow(TUTORIAL, book)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Not the suite's shared one, since the guides leave schedules and dead letters behind."""
    with LocalCluster(tmp_path_factory.mktemp("guides"), nodes=1, partitions=2) as cluster:
        yield cluster.endpoints


@pytest.mark.parametrize("page", sorted(WALKTHROUGHS - {TUTORIAL}))
def test_a_guide_prints_what_it_shows(page, node, tmp_path):
    with Runbook(tmp_path) as book:
        book.type(f"export RAFTSCHED_ENDPOINTS={node}")
        follow(page, book)


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    """Imports one of a page's Python files into this process, for a test on virtual time."""

    def load(page, name):
        for *_, block in blocks_of(ROOT / page):
            if file := file_named_in(block):
                (tmp_path / file).write_text(block)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    yield load
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    ("page", "name"),
    [
        (PAYMENT, "test_payments"),
        (REMINDER, "test_reminders"),
        (TRANSACTION, "test_shop"),
        (ORDER, "test_orders"),
    ],
)
def test_the_test_in_a_guide_passes(page, name, module_of):
    [test] = [f for key, f in vars(module_of(page, name)).items() if key.startswith("test_")]
    test()


def test_an_order_is_not_charged_another_amount(module_of):
    payments = module_of(PAYMENT, "payments")
    with raftsched.testing.cluster(payments.app):
        payments.pay(41, "visa", 500)
        with pytest.raises(raftsched.AlreadyExists):
            payments.pay(41, "visa", 600)


def test_explore_finds_the_double_charge_that_the_guide_says(module_of, monkeypatch):
    tests, keys = module_of(ORDER, "test_orders"), itertools.count()
    charge = tests.bank.charge
    monkeypatch.setattr(tests.bank, "charge", lambda *paid, **_: charge(*paid, next(keys)))
    with pytest.raises(raftsched.testing.CrashFailure, match="dies at fulfil:step:charge"):
        tests.test_only_an_approved_order_is_paid_for_and_only_once()


def test_reminders_go_wrong_only_as_the_guide_says(module_of):
    reminders = module_of(REMINDER, "reminders")
    with raftsched.testing.cluster(reminders.app) as cluster:

        def state_after_setting(booking, start):
            reminders.set_reminder(booking, start)
            cluster.advance(1)
            return cluster.client.get(f"remind-{booking}").state

        soon, later = cluster.now + timedelta(minutes=5), cluster.now + timedelta(days=1)
        assert state_after_setting(1, soon) is raftsched.State.SUCCEEDED
        assert state_after_setting(1, later) is raftsched.State.SCHEDULED
        reminders.cancel_reminder(1)
        assert state_after_setting(1, later) is raftsched.State.SCHEDULED
        assert state_after_setting(2, cluster.now - timedelta(1)) is raftsched.State.EXPIRED
        reminders.cancel_reminder(2)
        reminders.cancel_reminder(3)


def test_the_partner_gets_at_most_ten_calls_a_second_and_a_429_is_waited_out(module_of):
    partner = module_of(PARTNER, "partner")
    rate, burst = re.search(r"--rate (\S+) --burst (\d+)", (ROOT / PARTNER).read_text()).groups()
    calls = []

    def call_partner(product):
        calls.append((cluster.now, product))
        return (429, 20) if len(calls) == 1 else (200, 0)

    partner.call_partner = call_partner
    with raftsched.testing.cluster(partner.app) as cluster:
        cluster.client.set_queue("partner", rate=rate, burst=int(burst))
        task = partner.sync.options(max_attempts=1)
        ids = [task.submit(product).id for product in range(26)]
        cluster.advance(30)
        assert set(cluster.client.states(ids).values()) == {raftsched.State.SUCCEEDED}
    times = [time for time, _ in calls]
    assert min(b - a for a, b in zip(times, times[10:], strict=False)) > timedelta(seconds=1)
    assert times[25] - times[0] >= timedelta(seconds=3)
    assert calls[-1][1] == calls[0][1] and times[-1] - times[0] >= timedelta(seconds=20)
