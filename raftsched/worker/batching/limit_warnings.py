"""Warns a starting worker of any `max_running` that is below a batch handler's `max_size`.

Limits count items. So under such a limit no batch fills, and each waits for all of its `max_wait`.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from raftsched.client.clients import Client
from raftsched.client.settings import Settings
from raftsched.errors import RaftschedError
from raftsched.v1.worker_service_pb2 import Worker
from raftsched.worker.handler import Handler

logger = logging.getLogger("raftsched.worker.batching")


@contextmanager
def checking_limits(
    settings: Settings, worker: Worker, handlers: Mapping[str, Handler]
) -> Iterator[None]:
    """Check once, in the background. A worker of several tenants checks the first one's limits."""
    tenant = worker.tenant or worker.tenants[0]
    with Client(**replace(settings, tenant=tenant).arguments) as client:
        arguments = client, tenant, list(worker.queues), handlers
        thread = threading.Thread(
            target=_check, args=arguments, name="raftsched-limits", daemon=True
        )
        thread.start()
        yield
    thread.join()  # Closing the client has ended any call that it was making.


def _check(client: Client, tenant: str, queues: list[str], handlers: Mapping[str, Handler]) -> None:
    # The worker's token need not be allowed to read settings, and the link logs an outage.
    with suppress(RaftschedError):
        for name, handler in handlers.items():
            if handler.batch is None or not handler.batch.max_wait_s:
                continue
            for whose, most in _limits_on(client, tenant, handler, queues):
                if most and most < handler.batch.max_size:
                    logger.warning(
                        "batches of %s cannot reach their max_size of %d, because %s has a"
                        " max_running of %d. Each will wait for its max_wait of %g s",
                        *(name, handler.batch.max_size, whose, most, handler.batch.max_wait_s),
                    )


def _limits_on(
    client: Client, tenant: str, handler: Handler, queues: list[str]
) -> Iterator[tuple[str, int | None]]:
    for queue in [handler.queue] if handler.queue in queues else queues:
        yield f"queue {queue}", client.get_queue(queue).max_running
    yield f"type {handler.name}", client.get_type(handler.name).max_running
    yield f"tenant {tenant}", client.get_tenant(tenant).max_running
