"""A worker that lets its leases lapse, and reports on them when the task has been leased again.

The SDK's worker gives up a lease as soon as it is told to, so this one uses the plain calls.
"""

from contextlib import closing, suppress
from typing import Any

from google.protobuf.message import Message

from jepsen.history import Receipt, Start
from jepsen.recorder import now_us
from jepsen.workloads.session import Session, due_in_us
from jepsen.workloads.workload import Workload
from raftsched import ids
from raftsched.client.enums import Outcome
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.transport import steps
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.v1 import worker_service_pb2 as api
from raftsched.v1.task_pb2 import OUTCOME_SUCCEEDED

_QUEUE = "stragglers"
_WAIT_MS = 300


class Stragglers(Workload):
    name = "stragglers"
    threads = 1
    steps_per_s = 1.5
    exercises = ("stale_refused",)

    def __init__(self) -> None:
        # For each task, the token of the lease that is left to expire.
        self._lapsing: dict[str, int] = {}

    def step(self, session: Session) -> None:
        task = NewTask("straggle", queue=_QUEUE, max_lost_leases=20)
        session.submit(task, due_in_us(0), neglected=True)
        self.wind_down(session)

    def wind_down(self, session: Session) -> None:
        endpoints = session.random.sample(session.endpoints, len(session.endpoints))
        nodes = Nodes(
            [GrpcTransport(endpoint, session.credentials) for endpoint in endpoints], timeout_s=3
        )
        with closing(nodes), suppress(Unavailable):
            while leased := self._lease(session, nodes):
                for task in leased:
                    self._handle(session, nodes, task)

    def _handle(self, session: Session, nodes: Nodes, task: api.LeasedTask) -> None:
        if task.attempt == 1:
            self._lapsing[task.id] = task.fencing_token
            return
        tokens = [task.fencing_token]
        if task.id in self._lapsing:
            # The stale report comes before the live one, or after it.
            tokens.insert(session.random.randrange(2), self._lapsing.pop(task.id))
        for token in tokens:
            self._report(session, nodes, task.id, token)

    def _lease(self, session: Session, nodes: Nodes) -> list[api.LeasedTask]:
        worker = api.Worker(session_id=ids.new_id(), name=self.name, queues=[_QUEUE])
        worker.lease_duration.FromSeconds(1)
        request = api.LeaseTasksRequest(worker=worker, max_tasks=10)
        request.wait.FromMilliseconds(_WAIT_MS)
        leased: list[api.LeasedTask] = list(_call(nodes, "LeaseTasks", request).tasks)
        for task in leased:
            due_us = task.due_time.ToMicroseconds() or task.scheduled_time.ToMicroseconds()
            session.recorder.record(Start(task.id, task.fencing_token, now_us(), due_us, self.name))
        return leased

    def _report(self, session: Session, nodes: Nodes, task: str, token: int) -> None:
        report = api.Report(
            task_id=task, fencing_token=token, outcome=OUTCOME_SUCCEEDED, result=b"%d" % token
        )
        sent_us = now_us()
        request = api.CompleteTasksRequest(reports=[report])
        [receipt] = _call(nodes, "CompleteTasks", request).receipts
        accepted = not receipt.HasField("error")
        if accepted or receipt.error.code == FailedPrecondition.code:
            session.recorder.record(
                Receipt(task, token, Outcome.SUCCEEDED, accepted, sent_us, str(token))
            )


def _call(nodes: Nodes, name: str, request: Message) -> Any:
    tries = Tries(nodes, hold_s=_WAIT_MS / 1000)
    return steps.run(nodes.write(f"/raftsched.v1.WorkerService/{name}", request, tries))
