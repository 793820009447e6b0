"""A stream that reaches a node just as it stops must end, so that the worker tries the next one."""

import socket
import threading
from contextlib import suppress

import grpc

from raftsched.client.settings import Settings
from raftsched.client.transport.channels import Credentials
from raftsched.v1.worker_service_pb2 import Hello
from raftsched.worker.connection.stream import Stream
from tests.worker.scripted import idle_session, until

# Two HTTP/2 frames. The second says that the server is leaving, and has taken no stream.
SETTINGS = bytes.fromhex("000000 04 00 00000000")
GOAWAY = bytes.fromhex("000008 07 00 00000000 00000000 00000000")
TRIES = 50  # With gRPC's own retries, about one such stream in three never ended.


def read_to_its_end(stream):
    with suppress(grpc.RpcError):
        list(stream.responses())


def open_a_stream_as_the_node_stops():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
        credentials = Credentials(Settings((endpoint,)))
        stream = Stream(credentials, endpoint, Hello(), idle_session([]), slow_until_s=0)
        reader = threading.Thread(target=read_to_its_end, args=[stream], daemon=True)
        reader.start()
        connection, _ = listener.accept()
    with connection:
        connection.sendall(SETTINGS)
        received = b""
        while b"WorkerService/Work" not in received:
            received += (chunk := connection.recv(4096))
            assert chunk, "the worker closed the connection before it opened its stream"
        connection.sendall(GOAWAY)
        until(lambda: not reader.is_alive())
    stream.close()


def test_a_stream_that_a_stopping_node_did_not_take_ends():
    for _ in range(TRIES):
        open_a_stream_as_the_node_stops()
