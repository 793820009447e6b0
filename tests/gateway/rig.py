"""A cluster on virtual time, driven through its public API as a bare stub would drive it."""

import asyncio
import functools
import inspect
import itertools
from contextlib import suppress

from google.protobuf import message_factory
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from raftsched import limits
from raftsched.errors import PermissionDenied, Unauthenticated, Unavailable
from raftsched.testing.virtual_cluster import VirtualCluster
from raftsched.testing.virtual_loop import VirtualLoop
from raftsched.v1 import task_pb2, worker_service_pb2
from tests.gateway import descriptors

HOUR_S = 3600
DAY_S = 24 * HOUR_S

METHODS = {method.name: method for method in descriptors.METHODS.values()}


def on_cluster(nodes=3, partitions=3, *, replicas=0, init=True, **options):
    """Runs an async test with a Rig as its first argument. No node or replica may fail in it."""

    def decorate(test):
        async def main(parameters):
            rig = Rig(parameters.get("nodes", nodes), **options)
            try:
                if init:
                    await rig.start(partitions, replicas)
                await test(rig, **parameters)
            finally:
                rig.assert_healthy()
                rig.stop()

        @functools.wraps(test)
        def run(**parameters):
            loop = VirtualLoop()
            try:
                loop.run_until_complete(main(parameters))
            finally:
                loop.dispose()

        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


def seconds(count):
    duration = Duration()
    duration.FromMicroseconds(round(count * limits.SECOND_US))
    return duration


def state_name(task):
    return task_pb2.State.Name(task.state).removeprefix("STATE_")


def outcome_name(ended):
    return task_pb2.Outcome.Name(ended.outcome).removeprefix("OUTCOME_")


def lease_of(task):
    return {"task_id": task.id, "fencing_token": task.fencing_token}


def report_on(task, outcome="SUCCEEDED", **fields):
    return {**lease_of(task), "outcome": f"OUTCOME_{outcome}", **fields}


class Rig(VirtualCluster):
    token = ""  # for calls that name none

    def assert_healthy(self):
        assert self.crashes == []
        assert [m.node.replicas.failures for m in self.running if m.node.replicas.failures] == []

    @property
    def running(self):
        return [machine for machine in self.machines if machine.node]

    def other_than(self, *machines):
        return next(machine for machine in self.running if machine not in machines)

    def isolate(self, machine):
        for other in self.machines:
            self.network.block(machine.name, other.name)
            self.network.block(other.name, machine.name)

    def after(self, count_s):
        time = Timestamp()
        time.FromMicroseconds(self.now_us() + round(count_s * limits.SECOND_US))
        return time

    def ids_in(self, partition, count=1, prefix="t"):
        router = self.running[0].node.router
        every = (f"{prefix}{number}" for number in itertools.count())
        own = (each for each in every if router.partition_of("default", each) == partition)
        return list(itertools.islice(own, count))

    async def until(self, condition, within_s=10):
        deadline = self.loop.time() + within_s
        while not (await held if inspect.isawaitable(held := condition()) else held):
            assert self.loop.time() < deadline, f"not within {within_s} s"
            await asyncio.sleep(0.02)

    async def skip(self, count_s):
        """Leap ahead, and give the leaders' duties a moment to notice."""
        self.loop.leap(round(count_s * limits.SECOND_US))
        await asyncio.sleep(1)

    async def call(self, method, /, via=None, timeout_s=None, token=None, **fields):
        request = message_factory.GetMessageClass(METHODS[method].input_type)(**fields)
        return await self.send(method, request, via, timeout_s, token)

    async def send(self, method, request, via=None, timeout_s=None, token=None):
        assert request.ByteSize() <= limits.MAX_CALL_BYTES
        path = f"/{METHODS[method].containing_service.full_name}/{method}"
        answer = await (via or self.running[0]).call(
            path, request, timeout_s, self.token if token is None else token
        )
        assert answer.ByteSize() <= limits.MAX_CALL_BYTES
        return answer

    async def submit(self, id, via=None, timeout_s=None, **fields):
        task = {"id": id, "type": "job", **fields}
        return (await self.call("SubmitTask", via, timeout_s, task=task)).task

    async def submit_all(self, ids, via=None, **fields):
        tasks = [{"id": each, "type": "job", **fields} for each in ids]
        results = (await self.call("SubmitTasks", via, tasks=tasks)).results
        assert [result.error for result in results if result.HasField("error")] == []

    async def get(self, id, via=None, **fields):
        return (await self.call("GetTask", via, id=id, **fields)).task

    async def state(self, id, via=None):
        return state_name(await self.get(id, via))

    async def reaches(self, id, state, within_s=10):
        async def is_there():
            return await self.state(id) == state

        await self.until(is_there, within_s)

    async def list_all(self, via=None, **filters):
        tasks, token = [], ""
        while True:
            page = await self.call("ListTasks", via, page_token=token, **filters)
            tasks += page.tasks
            if not (token := page.next_page_token):
                return tasks

    async def lease(self, count=1, wait_s=0, via=None, **worker):
        answer = await self.call(
            "LeaseTasks", via, worker=worker, max_tasks=count, wait=seconds(wait_s)
        )
        return list(answer.tasks)

    async def complete(self, task, outcome="SUCCEEDED", via=None, **fields):
        """The reason for a refusal, or an empty text."""
        reports = [report_on(task, outcome, **fields)]
        [receipt] = (await self.call("CompleteTasks", via, reports=reports)).receipts
        return receipt.error.reason

    async def status(self, via=None):
        return (await self.call("GetClusterStatus", via)).status

    async def is_available(self):
        return all([(await self.status(machine)).available for machine in self.running])

    async def replicas_agree(self):
        return all(group.consistent for group in (await self.call("VerifyCluster")).groups)


class Worker:
    """Follows the stream's protocol, and reconnects at the next node when a stream ends."""

    def __init__(
        self,
        rig,
        session="w",
        *,
        slots=10,
        prefetch=0,
        via=None,
        finishes=False,
        token="",
        **worker,
    ):
        self.tasks = []
        self.arrived_us = {}
        self.receipts = []
        self.revocations = []
        self.renewals = []
        self.endings = []
        self.via = via or rig.running[0]
        self.is_frozen = False
        self._rig = rig
        self._worker = {"session_id": session, "name": session, **worker}
        self._capacity = {"slots": slots, "prefetch": prefetch}
        self._finishes = finishes
        self._token = token
        self._held = {}
        self._reports = {}
        self._outgoing = asyncio.Queue()
        self._jobs = [asyncio.create_task(job) for job in (self._connect(), self._beat())]

    @property
    def ids(self):
        return [task.id for task in self.tasks]

    async def gets(self, count, within_s=10):
        await self._rig.until(lambda: len(self.tasks) >= count, within_s)
        return self.tasks

    def say(self, **fields):
        self._outgoing.put_nowait(worker_service_pb2.WorkRequest(**fields))

    def resize(self, slots, prefetch=0):
        self._capacity = {"slots": slots, "prefetch": prefetch}
        self.say(capacity=self._capacity)

    def report(self, task, outcome="SUCCEEDED", **fields):
        self._reports[task.id, task.fencing_token] = report = report_on(task, outcome, **fields)
        self.say(reports=[report])

    def forget(self, task):
        """As if the message that carried the task had been lost."""
        del self._held[task.id, task.fencing_token]

    def hang_up(self):
        self._outgoing.put_nowait(None)

    def kill(self):
        for job in self._jobs:
            job.cancel()

    def lateness_us(self):
        return [
            self.arrived_us[task.id] - task.scheduled_time.ToMicroseconds() for task in self.tasks
        ]

    async def _connect(self):
        machines = self._rig.machines
        for number in itertools.count(1):
            self._outgoing = asyncio.Queue()
            hello = {"worker": self._worker, "stream_number": number, "held": self._held.values()}
            self.say(hello=hello, capacity=self._capacity, reports=self._reports.values())
            try:
                await self.via.work(self._outgoing.get, self._receive, self._token)
            except (Unauthenticated, PermissionDenied) as refusal:
                self.endings.append(refusal.reason)
                return
            except Unavailable as ending:
                self.endings.append(ending.reason)
            self.via = machines[(machines.index(self.via) + 1) % len(machines)]
            await asyncio.sleep(0.05)
            while self.is_frozen:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def _beat(self):
        for number in itertools.count(1):
            await asyncio.sleep(0.25)
            if not self.is_frozen:
                self.say(heartbeat=number)

    async def _receive(self, response):
        assert response.ByteSize() <= limits.MAX_CALL_BYTES
        for task in response.tasks:
            self.tasks.append(task)
            self.arrived_us[task.id] = self._rig.now_us()
            self._held[task.id, task.fencing_token] = lease_of(task)
            if self._finishes:
                self.report(task)
        for receipt in response.receipts:
            with suppress(KeyError):
                del self._reports[receipt.task_id, receipt.fencing_token]
                del self._held[receipt.task_id, receipt.fencing_token]
        self.receipts += response.receipts
        self.revocations += response.revocations
        self.renewals += response.renewals
