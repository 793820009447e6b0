"""How the writes of a process's handlers share calls."""

import queue
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest

from raftsched.client.transport.steps import run
from raftsched.v1.journal_service_pb2 import JournalWrite, WriteJournalResponse
from raftsched.worker.durable import journal_client


class HeldTransport:
    """Answers a call only when the test says so."""

    def __init__(self):
        self.calls = queue.SimpleQueue()

    def send(self, method, request, timeout_s):
        if not method.endswith("WriteJournal"):
            return Future()
        self.calls.put((request, answer := Future()))
        return answer

    def close(self):
        pass

    def next_call(self):
        """The names in the next call, and a function that answers it."""
        request, answer = self.calls.get(timeout=30)
        results = [{"entry": {"name": write.name}} for write in request.writes]
        names = [write.name for write in request.writes]
        return names, lambda: answer.set_result(WriteJournalResponse(results=results))


@pytest.fixture
def transport():
    return HeldTransport()


@pytest.fixture
def begin(transport, monkeypatch):
    monkeypatch.setattr(journal_client, "_PATIENCE_S", 60)

    def begin(name, is_repeat=False):
        steps = client.write([JournalWrite(tenant="t", task_id=name, name=name)], False, is_repeat)
        waited = next(steps)
        return lambda: waited.result(30) and [each.entry.name for each in run(steps)]

    with closing(journal_client.JournalClient([transport])) as client:
        yield begin


def test_writes_made_during_a_call_share_the_next_and_get_their_own_answers(transport, begin):
    ends = [begin("a")]
    _, answer = transport.next_call()
    ends += [begin("b"), begin("c")]
    answer()
    names, answer = transport.next_call()
    answer()
    assert names == ["b", "c"] and [end() for end in ends] == [["a"], ["b"], ["c"]]


def test_a_repeat_that_gets_no_answer_holds_up_no_new_write(transport, begin):
    begin("stuck", is_repeat=True)
    _, answer_the_repeat = transport.next_call()
    end = begin("new")
    transport.next_call()[1]()
    assert end() == ["new"]
    answer_the_repeat()


def test_the_next_call_waits_for_the_handlers_that_were_just_answered(
    transport, begin, monkeypatch
):
    now_s = [0]
    monkeypatch.setattr(journal_client, "time", SimpleNamespace(monotonic=lambda: now_s[0]))
    monkeypatch.setattr(journal_client, "_MOST_GATHERING_S", 60)
    end = begin("a1")
    _, answer = transport.next_call()
    begin("b1")
    now_s[0] = 120
    answer()
    assert end() == ["a1"]
    with pytest.raises(queue.Empty):
        transport.calls.get(timeout=0.05)
    begin("a2")
    names, answer = transport.next_call()
    answer()
    assert names == ["b1", "a2"]


@pytest.mark.parametrize(("took_s", "patience_s"), [(0.003, 0.05), (0.1, 0.2), (5, 0.5)])
def test_a_batch_waits_longer_for_a_busy_cluster_but_not_for_long(took_s, patience_s):
    lane = journal_client._Lane()
    lane.note_call(1, took_s)
    assert lane.patience_s == patience_s
