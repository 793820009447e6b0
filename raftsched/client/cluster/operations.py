"""Client calls that form a cluster, report its status, and list its workers and queues."""

from typing import Any

from raftsched import limits
from raftsched.client.cluster.status import ClusterStatus, QueueStatus, Verification, WorkerStatus
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Steps, collect
from raftsched.client.values.times import Seconds, seconds_of
from raftsched.errors import InvalidArgument, OutcomeUnknown, Unavailable
from raftsched.v1 import cluster_service_pb2 as cluster_api
from raftsched.v1 import worker_service_pb2 as worker_api

_CLUSTER = "/raftsched.v1.ClusterService/"
_WORKERS = "/raftsched.v1.WorkerService/"

# How long a node may take to form a cluster or to move a leader.
ELECTION_HOLD_S = 10.0
VERIFY_TIMEOUT_S = 3600.0


class ClusterOperations:
    _nodes: Nodes
    _tenant: str

    def cluster_status(self) -> Steps[ClusterStatus]:
        """Return the cluster's status as the first node to answer sees it. This needs no quorum."""
        request = cluster_api.GetClusterStatusRequest()
        return ClusterStatus.of(
            (yield from self._nodes.read(_CLUSTER + "GetClusterStatus", request)).status
        )

    def init_cluster(
        self, *, partitions: int | None = None, replicas: int | None = None
    ) -> Steps[ClusterStatus]:
        """Form the cluster unless it exists, and return once every Raft group has a leader."""
        request = cluster_api.InitClusterRequest(partitions=partitions or 0, replicas=replicas or 0)
        return ClusterStatus.of(
            (yield from self._write_with_election("InitCluster", request)).status
        )

    def verify_cluster(self, timeout: Seconds = VERIFY_TIMEOUT_S) -> Steps[Verification]:
        """Check that the replicas of each Raft group hold the same state.

        This reads all the data, so it is tried only once.
        """
        if not (timeout_s := seconds_of(timeout, "timeout")):
            raise InvalidArgument("timeout must be more than 0")
        # A quick call first makes the client choose a node that answers.
        yield from self.cluster_status()
        once = Tries(self._nodes, timeout_s, hold_s=timeout_s)
        request = cluster_api.VerifyClusterRequest()
        try:
            return Verification.of((yield from once.send(_CLUSTER + "VerifyCluster", request)))
        except OutcomeUnknown as error:
            raise Unavailable(error.message) from None

    def transfer_leadership(self, partition: int, node_id: str) -> Steps[None]:
        """Make the node the partition's leader, and return once it is."""
        request = cluster_api.TransferLeadershipRequest(partition=partition, node_id=node_id)
        yield from self._write_with_election("TransferLeadership", request)

    def workers(self) -> Steps[list[WorkerStatus]]:
        """Return the tenant's connected workers."""
        request = worker_api.ListWorkersRequest(tenant=self._tenant)
        method = _WORKERS + "ListWorkers"
        return collect(
            pages(self._nodes, method, request, lambda page: map(WorkerStatus.of, page.workers))
        )

    def queues(self) -> Steps[list[QueueStatus]]:
        """Return the task counts of each of the tenant's queues that has tasks or settings."""
        request = cluster_api.ListQueuesRequest(tenant=self._tenant, page_size=limits.MAX_PAGE_SIZE)
        method = _CLUSTER + "ListQueues"
        return collect(
            pages(self._nodes, method, request, lambda page: map(QueueStatus.of, page.queues))
        )

    def _write_with_election(self, name: str, request: Any) -> Steps[Any]:
        hold_s = min(ELECTION_HOLD_S, self._nodes.timeout_s)
        tries = Tries(self._nodes, self._nodes.timeout_s + hold_s, hold_s)
        return self._nodes.write(_CLUSTER + name, request, tries)
