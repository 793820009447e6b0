"""What probes and clients see of a node as it starts and stops."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import raftsched
from raftsched.local_cluster import free_port
from raftsched.v1 import cluster_service_pb2, cluster_service_pb2_grpc
from tests.processes.rig import RAFTCTL, python, until

CLIENT = """
import sys, threading, raftsched
client = raftsched.Client(sys.argv[1])
task = client.submit("later", delay=3600)
waiting = threading.Thread(target=client.wait, args=[task.id])
waiting.start()
print(flush=True)
while client.cluster_status().node_id == sys.argv[2]:
    client.submit("later", delay=3600)
client.cancel(task.id)
waiting.join()
"""


def test_a_client_moves_on_from_a_node_that_stops_and_prints_nothing(cluster, client):
    arguments = cluster.endpoints, client.cluster_status().node_id
    with python("-c", CLIENT, *arguments, GRPC_VERBOSITY="INFO") as process:
        process.stdout.readline()
        cluster.nodes[0].stop()
        _, stderr = process.communicate(timeout=60)
    # gRPC remarks on being asked to say more than warnings.
    said = [line for line in stderr.splitlines() if "Log level INFO" not in line]
    assert (process.returncode, said) == (0, [])


def test_the_health_port_tells_liveness_from_readiness_and_serves_nothing_else(tmp_path):
    port = free_port()
    address, probed = f"127.0.0.1:{port}", f"127.0.0.1:{port + 3}"
    flags = ["--data-dir", tmp_path, "--listen", address, "--health-listen", probed]
    with python(*RAFTCTL, "serve", *flags) as node, grpc.insecure_channel(probed) as channel:
        health = health_pb2_grpc.HealthStub(channel)

        def is_serving(name):
            request = health_pb2.HealthCheckRequest(service=name)
            answer = health.Check(request, timeout=30, wait_for_ready=True)
            return answer.status == answer.SERVING

        assert is_serving("") and not is_serving("readiness")
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            stub = cluster_service_pb2_grpc.ClusterServiceStub(channel)
            stub.GetClusterStatus(cluster_service_pb2.GetClusterStatusRequest())
        with raftsched.Client(address) as client:
            client.init_cluster(partitions=1)
        until(lambda: is_serving("readiness"))
        changes = health.Watch(health_pb2.HealthCheckRequest(service="readiness"), timeout=30)
        assert next(changes).status == health_pb2.HealthCheckResponse.SERVING
        node.send_signal(signal.SIGTERM)
        assert next(changes).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert node.wait(30) == 0
