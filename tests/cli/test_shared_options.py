import pytest

import raftsched
from raftsched.v1.cluster_service_pb2 import ListQueuesResponse
from tests.client.scripted import ScriptedNode, fail_with


@pytest.fixture
def node(raftctl, monkeypatch):
    with ScriptedNode(lambda _: ListQueuesResponse()) as node:
        monkeypatch.setenv("RAFTSCHED_ENDPOINTS", node.endpoint)
        yield node


@pytest.mark.parametrize("line", ["{} queue list", "queue {} list", "queue list {}"])
def test_a_shared_option_may_stand_anywhere(raftctl, node, line):
    assert raftctl(line.format("--tenant acme --token s3cret -o json")).stdout == "[]\n"
    assert (node.requests[0].tenant, node.metadata["authorization"]) == ("acme", "Bearer s3cret")


def test_a_flag_beats_a_variable_which_beats_the_file(raftctl, node, monkeypatch, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_bytes(f"endpoints: [{node.endpoint}]\r\ntenant: no\r\n".encode("utf-8-sig"))
    raftctl("queue list --config", config)
    monkeypatch.setenv("RAFTSCHED_TENANT", "variable")
    raftctl("queue list --config", config)
    raftctl("queue list --tenant flag --config", config)
    assert [request.tenant for request in node.requests] == ["no", "variable", "flag"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("endpoint: a:1", "unknown field `endpoint`"),
        ("tenant: a\ntenant: b", "line 2: found duplicate key"),
        ("tenant: [", "line 1"),
        (None, "cannot read"),
    ],
)
def test_a_bad_config_file_is_named(raftctl, tmp_path, text, cause):
    config = tmp_path / "config.yaml"
    if text:
        config.write_text(text)
    message = raftctl("queue list --config", config, code=2).stderr
    assert str(config) in message
    assert cause in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("task submit t --at 2030-01-01T09:00", "no time zone; write 2030-01-01T09:00:00Z"),
        ("task submit t --at '01/02/2030 09:00Z'", "ambiguous"),
        ("task submit t --in soon", "not a duration"),
        ("task submit t --in 99999999999999d", "too long"),
        ("task submit t --at now --in 1s", "exclude each other"),
        ("task submit t --payload '{a: 1}'", "not JSON"),
        ("task submit t --label a", "NAME=VALUE"),
        ("task submit t --label a=1 --label a=2", "two values"),
        ("task submit t --id 'a b'", "id must be"),
        ("task submit", "Give a TYPE"),
        ("task reschedule a", "exactly one of --at and --in"),
        ("task list --endpoints nowhere", "HOST:PORT"),
    ],
)
def test_bad_input_exits_with_2(raftctl, line, cause):
    assert cause in raftctl(line, code=2).stderr


def test_an_unreachable_cluster_exits_with_3(raftctl):
    result = raftctl("task submit t --call-timeout 1s", code=3)
    assert "cannot connect to 127.0.0.1" in result.stderr
    assert not result.stdout


def test_an_unknown_outcome_exits_with_4_and_tells_the_id(raftctl, node):
    node.answer = fail_with(raftsched.OutcomeUnknown("the leader was lost"))
    message = raftctl("task submit t --call-timeout 1s", code=4).stderr
    assert node.requests[0].tasks[0].id in message
