"""A test cluster for a Django project, which works inside a `TestCase`'s transaction."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from django.db import connections, transaction

from raftsched import testing
from raftsched.client.tasks.records import Task
from raftsched.client.values.times import Seconds
from raftsched.django.connections import middleware_for
from raftsched.django.discovery import load_app
from raftsched.django.transactions import create_outbox, outbox_aliases
from raftsched.limits import DEFAULT_CONCURRENCY
from raftsched.testing.exploring import explore_on


@contextmanager
def cluster(
    *, start: datetime | None = None, concurrency: int = DEFAULT_CONCURRENCY
) -> Iterator["DjangoCluster"]:
    """Like `raftsched.testing.cluster`, for all of the project's tasks.

        def test_receipt(self):
            cluster = self.enterContext(raftsched.django.testing.cluster())
            result = send_receipt.enqueue(order.pk)
            cluster.advance()
            result.refresh()

    Tasks use the test's own database connections, so they see its uncommitted rows.
    """
    app = load_app()
    with ExitStack() as stack:
        inner = stack.enter_context(testing.cluster(app, start=start, concurrency=concurrency))
        running = DjangoCluster(inner)
        for connection in running._connections.values():
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
        for alias in outbox_aliases():
            create_outbox(connections[alias])  # The tests may run without migrations.
        for hook in middleware_for(app, running._attempt):
            app.hooks.middleware.insert(0, hook)
            stack.callback(app.hooks.middleware.remove, hook)
        yield running


def explore(
    scenario: Callable[["DjangoCluster"], object],
    *,
    reset: Callable[[], object] | None = None,
    only: str | None = None,
    start: datetime | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> list[str]:
    """Like `raftsched.testing.explore`, for all of the project's tasks.

    What a run writes to the databases of the outbox is rolled back before the next.
    """

    @contextmanager
    def rolled_back(at: datetime) -> Iterator[DjangoCluster]:
        with ExitStack() as stack:
            running = stack.enter_context(cluster(start=at, concurrency=concurrency))
            for alias in outbox_aliases():
                stack.enter_context(transaction.atomic(alias))
                stack.callback(transaction.set_rollback, True, alias)
            yield running

    return explore_on(rolled_back, scenario, reset, only, start)


class DjangoCluster:
    """An `AppCluster` that relays the outbox by itself. It has the same attributes."""

    def __init__(self, inner: testing.AppCluster) -> None:
        self._inner = inner
        self._connections = {alias: connections[alias] for alias in connections}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def advance(self, duration: Seconds = 0) -> None:
        """Relay the outbox, and move the clock forward, running each task when it is due."""
        self._relay()
        self._inner.advance(duration)

    def submitted(self, type: Any = None) -> list[Task]:
        """The tasks so far, or those of one task or type's name. This runs nothing."""
        self._relay()
        return self._inner.submitted(getattr(type, "module_path", type))

    def _relay(self) -> None:
        for alias in outbox_aliases():
            if not self._connections[alias].needs_rollback:
                self._inner.relay(self._connections[alias])

    @contextmanager
    def _attempt(self, thread_ends: bool) -> Iterator[None]:
        """Lend the test's connections to the attempt's thread, and then relay what it enqueued."""
        for alias, connection in self._connections.items():
            connections[alias] = connection
        try:
            yield
        finally:
            self._relay()
