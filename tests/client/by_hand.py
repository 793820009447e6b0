"""Runs tasks on a real cluster by plain calls, without a worker."""

import grpc

from raftsched.v1 import task_pb2, worker_service_pb2, worker_service_pb2_grpc


def finish(client, count=1, *, result=b"null", error=None):
    """Lease this many of the default queue's tasks, and report a result or a permanent error."""
    tenant = client.settings.tenant
    outcome = task_pb2.OUTCOME_FAILED_PERMANENTLY if error else task_pb2.OUTCOME_SUCCEEDED
    with grpc.insecure_channel(client.settings.endpoints[0]) as channel:
        stub = worker_service_pb2_grpc.WorkerServiceStub(channel)
        while count:
            worker = worker_service_pb2.Worker(tenant=tenant, name="by-hand")
            lease = worker_service_pb2.LeaseTasksRequest(worker=worker, max_tasks=count)
            tasks = stub.LeaseTasks(lease, timeout=40).tasks
            assert tasks
            request = worker_service_pb2.CompleteTasksRequest(tenant=tenant)
            for task in tasks:
                request.reports.add(
                    task_id=task.id,
                    fencing_token=task.fencing_token,
                    outcome=outcome,
                    result=b"" if error else result,
                    error=error or "",
                )
            receipts = stub.CompleteTasks(request, timeout=30).receipts
            assert not any(receipt.HasField("error") for receipt in receipts)
            count -= len(tasks)
