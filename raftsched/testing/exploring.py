"""`explore`, which runs a scenario once for each point at which a worker could die."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from raftsched.app import App
from raftsched.errors import InvalidArgument
from raftsched.limits import DEFAULT_CONCURRENCY
from raftsched.testing.app_cluster import AppCluster, cluster
from raftsched.testing.crash_points import CrashPoints

_RESET_ADVICE = "Reset your fakes at the top of the scenario, or pass `reset=`"


class CrashFailure(AssertionError):
    """The scenario fails if the worker dies at `point`. Its cause is the scenario's own error."""

    point: str


def explore(
    app: App,
    scenario: Callable[[AppCluster], object],
    *,
    reset: Callable[[], object] | None = None,
    only: str | None = None,
    start: datetime | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> list[str]:
    """Run a scenario once clean, and then once for each point at which a worker could die.

        def scenario(cluster):
            fulfil.submit(7)
            cluster.advance(timedelta(days=30))
            assert bank.charges == 1

        raftsched.testing.explore(app, scenario, reset=bank.clear)

    The points are after each step but before its record, and after each handler but before its
    report. Each run has a new test cluster, made with `start` and `concurrency`, and `reset` is
    called before it. Returns the names of the points. The first that fails raises `CrashFailure`,
    and `only=NAME` runs that case alone.
    """
    return explore_on(
        lambda at: cluster(app, start=at, concurrency=concurrency), scenario, reset, only, start
    )


def explore_on(
    new_cluster: Callable[[datetime], AbstractContextManager[Any]],
    scenario: Callable[[Any], object],
    reset: Callable[[], object] | None,
    only: str | None,
    start: datetime | None,
) -> list[str]:
    """Like `explore`, on any kind of test cluster."""
    start_time = start or datetime.fromtimestamp(math.ceil(time.time()), UTC)

    def run(points: CrashPoints) -> BaseException | None:
        """Return what the scenario raised. `pytest.fail` raises no Exception."""
        try:
            _call(reset or (lambda: None))
            with new_cluster(start_time) as running:
                running.watch(points)
                _call(lambda: scenario(running))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            return error
        return None

    if only is not None:
        error = run(points := CrashPoints(only))
        if only not in points.reached:
            known = ", ".join(points.reached) or "none"
            raise InvalidArgument(f"the scenario has no point {only!r}; it has {known}") from error
        if error is not None:
            raise _failure(only, points, error) from error
        return [only]

    if (error := run(clean := CrashPoints())) is not None:
        error.add_note("This is the scenario's first run, in which no worker dies.")
        raise error
    if not clean.reached:
        raise InvalidArgument("the scenario runs no handler; call cluster.advance() in it")
    for point in clean.reached:
        error = run(points := CrashPoints(point))
        # Do not blame a crash for what an earlier run has left behind.
        if error is not None and (again := run(CrashPoints())) is not None:
            raise AssertionError(
                f"the scenario passes once, but fails when it is run again with no crash."
                f" {_RESET_ADVICE}"
            ) from again
        if point not in points.reached:
            raise AssertionError(
                f"the scenario's first run reached {point}, and a later one did not, so it is not"
                f" the same every time. {_RESET_ADVICE}"
            ) from error
        if error is not None:
            raise _failure(point, points, error) from error
    return list(clean.reached)


def _call(function: Callable[[], object]) -> None:
    if inspect.iscoroutine(returned := function()):
        asyncio.run(returned)


def _failure(point: str, points: CrashPoints, error: BaseException) -> CrashFailure:
    failure = CrashFailure(
        f"the scenario fails if the worker dies at {point}, when {points.reached[point]}:\n"
        f"{type(error).__name__}: {error}\n"
        f"To run this case alone, pass only={point!r} to explore."
    )
    failure.point = point
    return failure
