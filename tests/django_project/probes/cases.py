"""Tests that Django's own runner runs, inside its transactions."""

from contextlib import suppress
from datetime import timedelta
from unittest import mock

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, connections, transaction
from django.test import TestCase, TransactionTestCase, override_settings
from shop.models import Order

import raftsched
from probes import tasks
from raftsched.django import Backend, get_app, testing
from raftsched.django.framework import TaskResultDoesNotExist, signals

encrypting_app = raftsched.App(codec=raftsched.Encryption(raftsched.Encryption.generate_key()))


class WithCluster:
    def setUp(self):
        tasks.ran.clear()
        self.cluster = self.enterContext(testing.cluster())

    def finished(self, result, after=0):
        self.cluster.advance(after)
        result.refresh()
        return result


class Results(WithCluster, TestCase):
    def test_a_result_can_be_fetched_at_each_stage(self):
        task = tasks.echo.using(priority=7, queue_name="mail")
        result = task.enqueue(1, (2, "é"), args=None)
        assert tasks.echo.get_result(result.id) == result  # from the outbox
        self.cluster.submitted()
        assert tasks.echo.get_result(result.id) == result  # from the cluster
        assert (result.status, result.task, result.attempts) == ("READY", task, 0)
        self.finished(result)
        assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
        assert result.return_value == [[1, [2, "é"]], {"args": None}]
        assert result.started_at == result.finished_at == self.cluster.now

    def test_an_unknown_or_foreign_id_has_no_result(self):
        native = tasks.count_async.submit().id
        for result_id in ("missing", "", "a\0b", "a b", "x" * 5000, 7, native):
            with self.assertRaises(TaskResultDoesNotExist):
                tasks.echo.get_result(result_id)

    def test_failures_are_retried_and_keep_their_classes(self):
        result = self.finished(tasks.fail_until.enqueue(3))
        assert (result.status, result.attempts) == ("READY", 1)
        assert self.finished(result, after=60).return_value == result.id
        assert [each.exception_class for each in result.errors] == [KeyError, tasks.Declined]
        assert "in fail_until" in result.errors[0].traceback
        assert result.attempts == 3

    def test_a_backend_has_its_own_options(self):
        result = self.finished(tasks.fail_until.using(backend="once").enqueue(2), after=60)
        assert (result.status, result.attempts, len(result.errors)) == ("FAILED", 1, 1)
        assert tasks.fail_until.get_result(result.id).backend == "once"

    def test_a_cancelled_task_has_failed(self):
        result = tasks.echo.enqueue()
        self.cluster.client.cancel(self.cluster.submitted(tasks.echo)[0].id)
        assert self.finished(result).status == "FAILED"
        assert [each.exception_class for each in result.errors] == [raftsched.TaskCancelled]

    def test_a_return_value_that_is_not_json_is_not_retried(self):
        assert self.finished(tasks.return_a_set.enqueue(), after=60).status == "FAILED"
        assert tasks.ran == ["set"]

    def test_arguments_that_do_not_fit_are_named(self):
        result = self.finished(tasks.add_order.enqueue(), after=60)
        assert result.errors[0].exception_class is raftsched.TaskFailed
        assert "'email'" in result.errors[0].traceback

    def test_a_row_that_was_refused_has_failed(self):
        result = tasks.echo.enqueue()
        with connection.cursor() as cursor:
            cursor.execute("UPDATE raftsched_outbox SET refused = true, error = 'too old'")
        result.refresh()
        assert (result.status, result.errors[0].traceback) == ("FAILED", "too old")


class Running(WithCluster, TestCase):
    def test_a_deferred_task_is_not_early(self):
        result = tasks.echo.using(run_after=self.cluster.now + timedelta(days=1)).enqueue()
        assert self.finished(result, after=86_399).status == "READY"
        assert self.finished(result, after=1).status == "SUCCESSFUL"

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_naive_times_are_in_the_projects_zone(self):
        in_an_hour = self.cluster.now.replace(tzinfo=None) + timedelta(hours=9 + 1)
        result = tasks.echo.using(run_after=in_an_hour).enqueue()
        assert self.finished(result, after=7200).started_at == in_an_hour

    def test_higher_priorities_go_first(self):
        for priority in (-1, 0, 49, 50):
            tasks.echo.using(priority=priority).enqueue(priority)
        self.cluster.advance()
        assert tasks.ran == [(50,), (49,), (0,), (-1,)]

    def test_async_tasks_of_both_kinds_share_the_tests_transaction(self):
        result = async_to_sync(tasks.add_order_async.aenqueue)("ada@example.com")
        self.cluster.advance()
        fetched = async_to_sync(tasks.add_order_async.aget_result)(result.id)
        assert fetched.return_value == Order.objects.get().pk
        assert tasks.count_async.wait(tasks.count_async.submit(), timeout=1) == 1

    def test_what_a_task_enqueues_runs_in_the_same_advance(self):
        self.finished(tasks.enqueue_another.enqueue())
        assert Order.objects.get().email == "later@example.com"

    def test_only_declared_functions_run(self):
        other = self.cluster.client.submit("probes.tasks.undeclared")
        self.cluster.client.submit("probes.tasks.echo", {"args": [1]})
        self.cluster.advance(60)
        assert tasks.ran == [(1,)]
        assert self.cluster.client.get(other.id).state == "QUEUED"

    def test_signals_are_sent_for_each_attempt(self):
        seen = []

        def note(sender, task_result, **_):
            seen.append((sender, task_result.status))

        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(note)
            self.addCleanup(signal.disconnect, note)
        self.finished(tasks.fail_until.enqueue(2), after=60)
        statuses = "READY", "RUNNING", "FAILED", "RUNNING", "SUCCESSFUL"
        assert seen == [(Backend, status) for status in statuses]


class Durable(WithCluster, TestCase):
    def test_steps_use_the_attempts_connection_and_only_the_end_is_signalled(self):
        ends = []

        def note(task_result, **_):
            ends.append(task_result.status)

        signals.task_finished.connect(note)
        self.addCleanup(signals.task_finished.disconnect, note)
        for task in tasks.add_order_durably, tasks.add_order_durably_async:
            result = self.finished(task.enqueue(task.name))
            assert (result.status, result.errors) == ("READY", [])
            self.finished(result, after=61)
            assert result.return_value == Order.objects.get(email=task.name).pk
            assert result.errors == []
        assert ends == ["SUCCESSFUL"] * 2


class Exploring(TestCase):
    def test_a_step_that_is_not_safe_to_repeat_is_found_and_each_run_is_rolled_back(self):
        def scenario_of(task):
            def scenario(cluster):
                assert not Order.objects.exists()
                task.enqueue("ada@example.com")
                cluster.advance(3600)
                assert Order.objects.count() == 1

            return scenario

        assert len(testing.explore(scenario_of(tasks.add_order_durably_async))) == 3
        with self.assertRaisesMessage(raftsched.testing.CrashFailure, "durably:step:add"):
            testing.explore(scenario_of(tasks.add_order_durably))


@override_settings(RAFTSCHED={"APP": "probes.cases.encrypting_app"})
class Encrypted(WithCluster, TestCase):
    def test_the_apps_codec_applies(self):
        result = tasks.fail_until.enqueue(attempt=2)
        with connection.cursor() as cursor:
            cursor.execute("SELECT request FROM raftsched_outbox")
            assert b"attempt" not in bytes(cursor.fetchone()[0])
        assert tasks.fail_until.get_result(result.id).kwargs == {"attempt": 2}
        assert self.finished(result, after=60).return_value == result.id
        assert result.errors[0].exception_class is KeyError


class Transactions(WithCluster, TransactionTestCase):
    databases = ("default", "other")

    def test_outside_a_transaction_the_cluster_is_called_at_once(self):
        assert self.cluster.client.get(tasks.echo.enqueue().id).state == "QUEUED"

    def test_only_what_commits_is_run(self):
        for alias in sorted(self.databases):  # Django makes it a set.
            with transaction.atomic(alias):
                kept = tasks.echo.enqueue(alias)
                with suppress(KeyError), transaction.atomic(alias):
                    lost = tasks.echo.enqueue("rolled back")
                    raise KeyError
                assert self.cluster.client.get_many([kept.id]) == {}
            assert self.finished(kept).status == "SUCCESSFUL"
            self.assertRaises(TaskResultDoesNotExist, lost.refresh)
        assert tasks.ran == [("default",), ("other",)]

    def test_without_autocommit_a_transaction_is_followed_before_its_first_query(self):
        unopened = connection.copy()
        unopened.settings_dict["AUTOCOMMIT"] = False
        with mock.patch.object(connections._connections, "default", unopened):
            lost = tasks.echo.enqueue()
            transaction.rollback()
            unopened.close()
        self.assertRaises(TaskResultDoesNotExist, lost.refresh)

    def test_a_backend_can_ignore_the_transaction(self):
        with transaction.atomic():
            result = tasks.echo.using(backend="at_once").enqueue()
            transaction.set_rollback(True)
        assert self.finished(result).status == "SUCCESSFUL"


class Settings(TestCase):
    def test_a_bad_option_is_named(self):
        for options in {"endpoints": "x"}, {"max_attempts": -1}, {"follow_transaction": "no"}:
            with self.assertRaisesMessage(ImproperlyConfigured, next(iter(options))):
                Backend("default", {"OPTIONS": options})

    def test_an_imported_batch_function_leads_to_its_app(self):
        app = raftsched.App()
        members = [app.batch(name="index")(lambda items: None)]
        with (
            override_settings(RAFTSCHED={}),
            mock.patch("raftsched.django.project.task_modules_members", return_value=members),
        ):
            self.assertIs(get_app(), app)

    def test_a_bad_setting_is_named(self):
        for given, message in [
            ({"APPS": "x"}, "any of APP"),
            ({"IMPORTS": "probes.cases"}, "must be a list"),
            ({"IMPORTS": ["probes.cases"]}, "probes.cases, shop.tasks"),
            ({"APP": "probes.tasks.ran"}, "not a raftsched.App"),
        ]:
            with (
                override_settings(RAFTSCHED=given),
                self.assertRaisesMessage(ImproperlyConfigured, message),
            ):
                get_app()
