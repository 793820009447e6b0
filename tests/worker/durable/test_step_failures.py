"""Steps that fail: their retries, their recorded errors, and replays of a dead letter."""

import asyncio
import errno
from datetime import timedelta
from itertools import pairwise
from urllib.error import HTTPError

import pytest

import raftsched
from raftsched import State, context
from tests.worker.durable.rig import DAY, Declined, decline, end_of


def test_a_step_backs_off_by_its_own_policy_without_a_slot(app, ran):
    def flaky():
        ran.append(cluster.now)
        if len(ran) < 4:
            raise ConnectionError

    @app.task(max_attempts=1, retry_delay=0.5)
    def job():
        steps = context().options(max_attempts=4, retry_delay=timedelta(hours=2), retry_jitter=0)
        context().options(max_attempts=4).step("first", int)
        steps.step("second", flaky)

    other = app.task(name="other")(lambda: "ran")
    with raftsched.testing.cluster(app, concurrency=1) as cluster:
        task = job.submit()
        cluster.advance(60)
        assert cluster.client.wait(other.submit().id, 1).result == "ran"
        assert cluster.client.wait(task.id, DAY).state is State.SUCCEEDED
    waits = [(b - a).total_seconds() for a, b in pairwise(ran)]
    assert waits == pytest.approx([7200] * 3, abs=1)


def test_a_step_without_a_policy_has_its_tasks(app, cluster, ran):
    @app.task(max_attempts=3, retry_delay=10, retry_jitter=0)
    def job():
        context().step("charge", lambda: ran.append(cluster.now) or 1 / 0)

    task = end_of(cluster, job)
    assert [(each - ran[0]).total_seconds() for each in ran] == pytest.approx([0, 10, 30], abs=0.1)
    assert task.state is State.FAILED and task.error.startswith("ZeroDivisionError: division by")
    assert "Step 'charge' failed for good on try 3" in task.error and "1 / 0" in task.error
    assert "try 1 of step 'charge'" in cluster.describe_failures()


@pytest.mark.parametrize(
    ("task_options", "step_options", "tries"),
    [
        ({}, {"max_attempts": 2, "retry_delay": 0}, 2),
        ({}, {"backoff": "none"}, 1),
        ({}, {"retry_on": ConnectionError}, 1),
        ({"retry_on": ConnectionError}, {}, 1),
        ({"retry_on": ConnectionError}, {"retry_on": ValueError}, 4),
        ({"at_most_once": True}, {}, 1),
    ],
)
def test_the_number_of_tries(app, cluster, ran, task_options, step_options, tries):
    @app.task(**task_options)
    def job():
        try:
            context().options(**step_options).step("charge", decline, ran)
        except raftsched.StepFailed as error:
            return error.tries

    assert end_of(cluster, job).result == tries == len(ran)


def test_a_final_failure_is_caught_in_the_same_way_on_every_replay(app, cluster, ran):
    seen = []

    @app.task(max_attempts=1)
    def job():
        try:
            context().step("charge", decline, ran)
        except Declined as error:
            seen.append((str(error), error.args, error.code, error.step, hasattr(error, "socket")))
        context().sleep(DAY)

    assert end_of(cluster, job).state is State.SUCCEEDED
    assert seen == [("visa was declined", ("visa was declined",), 51, "charge", False)] * 2
    assert ran == ["charge"]


class Final(KeyError):
    def __init_subclass__(cls):
        raise TypeError


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "caught_as"),
    [
        (raftsched.PermanentError("no"), raftsched.PermanentError),
        (FileNotFoundError(2, "gone"), FileNotFoundError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeDecodeError),
        (Final("key"), KeyError),
        (Unprintable(), Unprintable),
        (ValueError("\ud800" + "\0" * 50_000, float("nan")), ValueError),
        (ExceptionGroup("many", [ValueError()]), raftsched.StepFailed),
    ],
    ids=lambda each: type(each).__name__,
)
def test_any_exception_can_be_recorded(app, cluster, error, caught_as):
    def fail():
        raise error

    @app.task(max_attempts=1)
    def job():
        with pytest.raises(caught_as) as caught:
            context().step("fail", fail)
        return isinstance(caught.value, raftsched.StepFailed)

    assert end_of(cluster, job).result is True


class Slotted(Exception):
    __slots__ = ("code", "never_set")

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (OSError(errno.ENOSPC, "full", "a.txt"), {"errno": errno.ENOSPC, "filename": "a.txt"}),
        (HTTPError("http://a.test", 404, "gone", {}, None), {"code": 404, "reason": "gone"}),
        (ImportError("no", name="yaml"), {"name": "yaml"}),
        (Slotted(7), {"code": 7}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_failure_keeps_the_attributes_that_callers_branch_on(app, cluster, error, attributes):
    def fail():
        raise error

    @app.task(max_attempts=1)
    def job():
        try:
            context().step("fail", fail)
        except type(error) as caught:
            return {name: getattr(caught, name) for name in attributes}

    assert end_of(cluster, job).result == attributes


def test_reading_an_attribute_that_was_not_recorded_says_why_it_is_missing(app, cluster, ran):
    @app.task(max_attempts=1)
    def job():
        try:
            context().step("charge", decline, ran)
        except Declined as error:
            error.socket.close()

    error = end_of(cluster, job).error
    assert "step 'charge' has no attribute 'socket'. Only those that are plain JSON" in error


def test_a_dead_letter_goes_on_from_its_failed_step(app, cluster, ran):
    @app.task(max_attempts=1)
    def job():
        context().step("reserve", ran.append, "reserve")
        context().step("charge", lambda: "charge" in ran or decline(ran))

    task = end_of(cluster, job)
    cluster.client.replay_dead_letters([task.id])
    assert cluster.client.wait(task.id, 60).state is State.SUCCEEDED
    assert ran == ["reserve", "charge"]


def test_a_replay_does_not_go_on_with_work_that_has_been_refunded(app, cluster, ran):
    @app.task(max_attempts=1)
    def job():
        try:
            context().step("charge", decline, ran)
        except Declined:
            context().step("refund", ran.append, "refund")
            raise

    task = end_of(cluster, job)
    cluster.client.replay_dead_letters([task.id])
    assert cluster.client.wait(task.id, 60).state is State.FAILED
    assert ran == ["charge", "refund"]


@pytest.mark.parametrize("yields", [0, 3, 100])
def test_a_replay_repeats_a_failed_step_that_others_ran_beside(app, cluster, ran, yields):
    async def charge():
        return "charge" in ran or decline(ran)

    async def other():
        for _ in range(yields):
            await asyncio.sleep(0)

    @app.task(max_attempts=1)
    async def job():
        ctx = context()
        await asyncio.gather(ctx.step_async("charge", charge), ctx.step_async("other", other))

    task = end_of(cluster, job)
    assert task.state is State.FAILED
    cluster.client.replay_dead_letters([task.id])
    assert cluster.client.wait(task.id, 60).state is State.SUCCEEDED


def test_a_snooze_in_a_step_spends_no_try(app, cluster, ran):
    def poll():
        ran.append(1)
        if len(ran) < 5:
            raise raftsched.Snooze(60)

    job = app.task(name="job", max_attempts=1)(lambda: context().step("poll", poll))
    assert end_of(cluster, job).state is State.SUCCEEDED
