import grpc

import raftsched
from raftsched import limits
from raftsched.ids import new_id
from raftsched.v1.task_service_pb2 import GetTasksRequest
from tests.processes.rig import until

GET_TASKS = "/raftsched.v1.TaskService/GetTasks"


def test_a_connection_that_reads_no_answers_is_refused_until_it_does(endpoints):
    def is_refused():
        try:
            channel.unary_unary(GET_TASKS)(b"")
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            return True
        return False

    with (
        raftsched.Client(endpoints, tenant=(tenant := new_id())) as client,
        # Otherwise gRPC widens the window, and takes in what its caller has not asked for.
        grpc.insecure_channel(endpoints, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        ids = [client.submit("job", {"a": "a" * 250_000}, delay=3600).id for _ in range(8)]
        request = GetTasksRequest(tenant=tenant, ids=ids).SerializeToString()
        count = 2 + limits.MAX_UNREAD_BYTES // (len(ids) * 250_000)
        unread = [channel.unary_stream(GET_TASKS)(request) for _ in range(count)]
        until(is_refused)
        assert len(client.get_many(ids)) == len(ids)
        for call in unread:
            call.cancel()
        until(lambda: not is_refused())
