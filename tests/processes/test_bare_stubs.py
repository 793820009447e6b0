"""What a client in any language meets, without the SDK."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from raftsched import limits
from raftsched.ids import new_id
from raftsched.v1 import task_service_pb2 as api
from raftsched.v1.task_service_pb2_grpc import TaskServiceStub
from tests.gateway.descriptors import METHODS

SERVICES = sorted({method.containing_service.full_name for method in METHODS.values()})


@pytest.fixture
def channel(endpoints):
    with grpc.insecure_channel(endpoints) as channel:
        yield channel


@pytest.mark.parametrize("service", ["", *SERVICES])
def test_health_is_served(channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    assert response.status == response.SERVING


def test_reflection_describes_the_public_services_and_no_internal_one(channel):
    described = ProtoReflectionDescriptorDatabase(channel)
    assert sorted(name for name in described.get_services() if "raftsched" in name) == SERVICES
    [service] = described.FindFileContainingSymbol("raftsched.v1.TaskService").service
    assert "GetTask" in [method.name for method in service.method]


def test_a_call_over_the_limit_is_refused_whole(channel):
    stub, tenant = TaskServiceStub(channel), new_id()

    def submit(count):
        task = {"type": "big", "payload": bytes(limits.MAX_PAYLOAD_BYTES)}
        tasks = [{"id": f"t{n}", **task} for n in range(count)]
        stub.SubmitTasks(api.SubmitTasksRequest(tenant=tenant, tasks=tasks), timeout=30)

    def stored():
        # Not a list, whose first page is short if one partition holds over 2 MiB of them.
        asked = (api.GetTasksRequest(tenant=tenant, ids=[f"t{n}"]) for n in range(too_many))
        return sum(len(stub.GetTasks(each, timeout=30).tasks) for each in asked)

    too_many = limits.MAX_CALL_BYTES // limits.MAX_PAYLOAD_BYTES
    with pytest.raises(grpc.RpcError) as refusal:
        submit(too_many)
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(limits.MAX_CALL_BYTES) in refusal.value.details()
    assert stored() == 0
    submit(too_many - 1)
    assert stored() == too_many - 1
