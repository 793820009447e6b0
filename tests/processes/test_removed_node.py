"""A node that is started after its removal, as a supervisor would start it."""

import socket
from random import Random

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from raftsched.gateway.transport.health import READINESS
from raftsched.local_cluster import LocalNode, free_port
from raftsched.node.identity import load_identity
from raftsched.storage.data_directory import DataDirectory


@pytest.fixture
def removed(tmp_path):
    disk = DataDirectory(tmp_path / "node")
    identity = load_identity(disk, Random(0))
    identity.is_removed = True
    identity.save(disk)
    disk.close()
    node = LocalNode(tmp_path / "node", port := free_port(), [f"127.0.0.1:{port + 1}"])
    node.port = port
    yield node
    node.kill()


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--if-removed", "exit"], 0)])
def test_it_says_why_it_exits(removed, flags, code):
    removed.command += flags
    removed.start()
    assert removed.process.wait(60) == code
    assert "has been removed" in removed.last_words()


def test_an_idle_one_is_alive_but_not_ready_and_turns_clients_away(removed):
    probed = f"127.0.0.1:{removed.port + 3}"
    removed.command += ["--if-removed", "idle", "--health-listen", probed]
    removed.start()
    with grpc.insecure_channel(probed, [("grpc.enable_http_proxy", 0)]) as channel:
        check = HealthStub(channel).Check
        alive, ready = (
            check(HealthCheckRequest(service=name), timeout=60, wait_for_ready=True).status
            for name in ("", READINESS)
        )
    assert (alive, ready) == (HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", removed.port))
    removed.process.terminate()
    assert removed.process.wait(60) == 0
