"""raftsched's client and worker: `python -m raftsched.bench.sdk_roles client|worker OPTIONS`."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from raftsched import App, AsyncClient, Client, NewTask, Refusal, Task, Worker
from raftsched.bench.roles import serve_client, serve_worker
from raftsched.bench.runs import recorder
from raftsched.bench.samples import Sample

TASK_TYPE = "bench"
CONCURRENT_CALLS = 1000


class Options(msgspec.Struct, frozen=True):
    """`work_s` is how long the handler takes. With `threads`, the handler is not async."""

    queue: str
    retention_s: float | None = None
    work_s: float = 0
    threads: bool = False


class SdkProducer:
    def __init__(self, client: Client, options: Options) -> None:
        self._client = client
        self._options = options

    def submit_one(self, sample: Sample) -> None:
        self._client.submit(
            TASK_TYPE,
            sample.payload,
            id=sample.id,
            at=datetime.fromtimestamp(sample.payload["due_s"], UTC),
            queue=self._options.queue,
            retention=self._options.retention_s,
        )

    def submit_now(self, sample: Sample) -> None:
        queue, retention_s = self._options.queue, self._options.retention_s
        self._client.submit(
            TASK_TYPE, sample.payload, id=sample.id, queue=queue, retention=retention_s
        )

    def submit_bulk(self, samples: Iterable[Sample]) -> None:
        deque(self.submit_each(samples), maxlen=0)

    def submit_each(self, samples: Iterable[Sample]) -> Iterator[Task]:
        queue, retention_s = self._options.queue, self._options.retention_s
        tasks = (
            NewTask(
                TASK_TYPE,
                payload,
                id=id,
                at=datetime.fromtimestamp(payload["due_s"], UTC),
                queue=queue,
                retention=retention_s,
            )
            for id, payload in samples
        )
        for outcome in self._client.submit_each(tasks):
            if isinstance(outcome, Refusal):
                raise outcome.error
            yield outcome

    def submit_concurrently(self, samples: list[Sample]) -> None:
        asyncio.run(self._submit_from_coroutines(iter(samples)))

    def count_unfinished(self) -> int:
        queues = (queue for queue in self._client.queues() if queue.name == self._options.queue)
        return sum(queue.pending + queue.running for queue in queues)

    async def _submit_from_coroutines(self, remaining: Iterator[Sample]) -> None:
        async def submit_in_turn() -> None:
            for id, payload in remaining:
                at = datetime.fromtimestamp(payload["due_s"], UTC)
                await client.submit(
                    TASK_TYPE, payload, id=id, at=at, queue=queue, retention=retention_s
                )

        queue, retention_s = self._options.queue, self._options.retention_s
        settings = self._client.settings
        client = AsyncClient(**settings.arguments)
        async with client:
            await asyncio.gather(*(submit_in_turn() for _ in range(CONCURRENT_CALLS)))


def _worker(options: Options) -> Worker:
    app, record, work_s = App(), recorder(), options.work_s

    def on_thread(n: int, due_s: float, user: int, order: str, template: str) -> None:
        record(n, due_s)
        if work_s:
            time.sleep(work_s)

    async def on_loop(n: int, due_s: float, user: int, order: str, template: str) -> None:
        record(n, due_s)
        if work_s:
            await asyncio.sleep(work_s)

    app.task(name=TASK_TYPE, queue=options.queue)(on_thread if options.threads else on_loop)
    return Worker(app)


def main(role: str, encoded_options: str) -> None:
    options = msgspec.json.decode(encoded_options, type=Options)
    if role == "worker":
        serve_worker(_worker(options).run)
        return
    with Client() as client:
        serve_client(SdkProducer(client, options))


if __name__ == "__main__":
    main(*sys.argv[1:])
