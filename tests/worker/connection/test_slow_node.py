"""A worker gives a node longer to answer if it has had to come back to it after a silence."""

import pytest

from raftsched.client.settings import Settings
from raftsched.v1.worker_service_pb2 import Worker
from raftsched.worker.connection import link as link_module
from raftsched.worker.connection.link import Link
from tests.worker.scripted import idle_session, until


def silence_borne_s(stream):
    borne_s = 0
    while not stream.fell_silent and borne_s < 100:
        stream.tick(0.25)
        borne_s += 0.25
    return borne_s


@pytest.mark.parametrize(
    ("lease_s", "memory_s", "second_s"),
    [(10, 600, 3.5), (3, 600, 1.5), (90, 600, 5.25), (10, 0, 1.5)],
)
def test_the_second_silence_may_be_longer(node, monkeypatch, lease_s, memory_s, second_s):
    monkeypatch.setattr(link_module, "_SLOW_NODE_MEMORY_S", memory_s)
    node.answers_heartbeats, answered = False, []
    worker = Worker(lease_duration={"seconds": lease_s})
    link = Link(Settings((node.endpoint,)), worker, idle_session(answered))
    link.open()
    try:
        until(lambda: answered)
        assert silence_borne_s(answered[0]) == 1.5
        until(lambda: len(answered) == 2)
        assert silence_borne_s(answered[1]) == second_s
    finally:
        link.close()
