import asyncio

import pytest

import raftsched
from raftsched.v1 import cluster_service_pb2 as api
from tests.client.scripted import ScriptedNode, dead_endpoint


def node_that_finds(*groups):
    def answer(request):
        if isinstance(request, api.VerifyClusterRequest):
            return api.VerifyClusterResponse(groups=groups)
        return api.GetClusterStatusResponse()

    return ScriptedNode(answer)


def test_a_sound_cluster_verifies(raftctl, client):
    client.submit("never", delay=3600)
    verification = raftctl.json("cluster verify")
    assert verification["consistent"]
    assert [group["id"] for group in verification["groups"]] == list(range(7))
    assert all(all(group["digests"].values()) for group in verification["groups"])
    assert asyncio.run(raftsched.AsyncClient().verify_cluster()).consistent


@pytest.mark.parametrize(("digest", "finding"), [("bb", "DIFFERENT"), ("", "1 of 2 answered")])
def test_a_replica_that_differs_or_is_silent_fails_the_command(raftctl, digest, finding):
    sound = {"id": 0, "consistent": True, "digests": {"n1": "aa", "n2": "aa"}}
    with node_that_finds(sound, {"id": 1, "digests": {"n1": "aa", "n2": digest}}) as node:
        result = raftctl("cluster verify --endpoints", node.endpoint, code=1)
    assert finding in result.stdout
    assert "1 of 2 groups did not verify" in result.stderr


def test_the_one_try_goes_to_a_node_that_answers(raftctl):
    with dead_endpoint() as dead, node_that_finds({"consistent": True}) as node:
        assert raftctl.json("cluster verify --endpoints", f"{dead},{node.endpoint}")["consistent"]
