"""PgQueuer's client and worker.

Run as `python -m benchmarks.peers.pgqueuer_roles PORT client`, or with `PORT worker POLL_S`.
"""

import sys
import time
from datetime import timedelta

import asyncpg  # type: ignore[import-not-found]
import msgspec
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager  # type: ignore[import-not-found]

from raftsched.addresses import LOOPBACK
from raftsched.bench.roles import serve_client, serve_worker
from raftsched.bench.runs import recorder
from raftsched.bench.samples import Sample

ENTRYPOINT = "bench"
BATCH = 1000


async def connect(port: str) -> Queries:
    connection = await asyncpg.connect(f"postgresql://bench@{LOOPBACK}:{port}/postgres")
    return Queries(AsyncpgDriver(connection))


class PgQueuerProducer:
    def __init__(self, port: str) -> None:
        self._run = uvloop.new_event_loop().run_until_complete
        self._queries = self._run(connect(port))
        if not self._run(self._queries.schema_is_installed()):
            self._run(self._queries.install())

    def submit_one(self, sample: Sample) -> None:
        self.submit_bulk([sample])

    def submit_now(self, sample: Sample) -> None:
        payload = msgspec.json.encode(sample.payload)
        self._run(self._queries.enqueue(ENTRYPOINT, payload, dedupe_key=sample.id))

    def submit_bulk(self, samples: list[Sample]) -> None:
        for start in range(0, len(samples), BATCH):
            self._run(self._enqueue(samples[start : start + BATCH]))

    def submit_concurrently(self, samples: list[Sample]) -> None:
        """This is serial, because a connection takes one call at a time."""
        for sample in samples:
            self.submit_one(sample)

    def count_unfinished(self) -> int:
        return sum(row.count for row in self._run(self._queries.queue_size()))

    async def _enqueue(self, batch: list[Sample]) -> None:
        payloads = [msgspec.json.encode(payload) for _, payload in batch]
        now_s = time.time()
        await self._queries.enqueue(
            [ENTRYPOINT] * len(batch),
            payloads,
            [0] * len(batch),
            [timedelta(seconds=payload["due_s"] - now_s) for _, payload in batch],
            [id for id, _ in batch],
        )


async def work(port: str, poll_s: str) -> None:
    manager, record = QueueManager(await connect(port)), recorder()

    async def handle(job: Job) -> None:
        # PgQueuer takes a delay, not a time, so lateness is measured from the due time that it
        # stored.
        record(msgspec.json.decode(job.payload)["n"], job.execute_after.timestamp())

    manager.entrypoint(ENTRYPOINT)(handle)
    # The constructor does not take this setting. Its default of 0.1 s would limit the precision.
    manager.min_dequeue_poll_interval = timedelta(seconds=float(poll_s))
    await manager.run(batch_size=BATCH)


def main(port: str, role: str, *settings: str) -> None:
    if role == "worker":
        serve_worker(lambda: uvloop.run(work(port, *settings)))
    else:
        serve_client(PgQueuerProducer(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
