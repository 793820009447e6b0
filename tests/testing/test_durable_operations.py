"""What an operator can do to a durable function through the SDK."""

import asyncio
from datetime import timedelta

import pytest

import raftsched
from raftsched import EntryKind, FailedPrecondition, InvalidArgument, WaitReason, limits
from raftsched.v1.journal_service_pb2 import ReadJournalRequest


def shop(effects, **settings):
    app = raftsched.App(**settings)

    def do(what):
        effects.append(what)
        return what

    @app.task
    def fulfil():
        ctx = raftsched.context()
        ctx.step("charge", do, "charged")
        try:
            answer = ctx.receive("approval", dict, timeout=timedelta(days=7))
        except raftsched.Cancelled:
            ctx.step("refund", do, "refunded")
            raise
        for box in "ab":
            ctx.step("ship", do, box)
        return answer

    return app, fulfil


def test_a_function_is_inspected_signalled_and_retried_from_a_step():
    app, fulfil = shop(effects := [])
    with raftsched.testing.cluster(app) as cluster:
        client, id = cluster.client, fulfil.submit().id
        assert (client.get(id).journal, list(client.journal(id))) == (None, [])
        client.signal(id, "note", "early")
        cluster.advance()
        [wait] = client.get(id).journal.waits_for
        assert (wait.kind, wait.wake_time) == (EntryKind.RECEIVE, cluster.now + timedelta(days=7))
        assert client.explain(id).reason is WaitReason.SUSPENDED
        assert [each.name for each in client.waiting_signals(id)] == ["note"]

        client.signal(id, "approval", {"by": "ada"}, signal_id=7)
        assert client.wait(id).result == {"by": "ada"}
        client.signal(id, "approval", {"by": "ada"}, signal_id=7)
        with pytest.raises(FailedPrecondition, match="it is SUCCEEDED"):
            client.signal(id, "approval")
        assert {each.label: each.result for each in client.journal(id)} == {
            "charge": "charged",
            "approval": {"by": "ada"},
            "ship": "a",
            "ship#2": "b",
        }

        client.retry(id, from_step="ship#2")
        cluster.advance()
        assert effects == ["charged", "a", "b", "b"]


@pytest.mark.parametrize(("force", "undone"), [(False, ["refunded"]), (True, [])])
def test_a_cancel_compensates_unless_it_is_forced(force, undone):
    app, fulfil = shop(effects := [])
    with raftsched.testing.cluster(app) as cluster:
        id = fulfil.submit().id
        cluster.advance()
        assert cluster.client.cancel(id, force=force).journal.cancelling is not force
        assert (cluster.client.wait(id).state, effects) == ("CANCELLED", ["charged", *undone])


def test_the_async_client_reads_every_page_and_a_codec_hides_the_signal(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JOURNAL_PAGE_SIZE", 3)

    class Reversing:
        encode = decode = staticmethod(lambda data: data[::-1])

    async def results(client, id):
        await client.signal(id, "approval", {"by": "ada"})
        await client.wait(id)
        return [each.result async for each in client.journal(id)]

    app, fulfil = shop([], codec=Reversing())
    with raftsched.testing.cluster(app) as cluster:
        id = fulfil.submit().id
        assert asyncio.run(results(cluster.async_client, id))[1:] == [{"by": "ada"}, "a", "b"]
        request = ReadJournalRequest(id=id)
        stored = cluster.call("/raftsched.v1.JournalService/ReadJournal", request)
        assert stored.entries[1].result.startswith(b'{"$raftsched.encoded"')


def test_bad_arguments_are_refused_before_anything_is_sent():
    with raftsched.testing.cluster() as cluster:
        client = cluster.client
        for call, cause in (
            (lambda: client.signal("t", ""), "name must not be empty"),
            (lambda: client.signal("t", True), "name must be a string"),
            (lambda: client.signal("t", "\udcff"), "valid Unicode"),
            (lambda: client.signal("t", "a", object()), "cannot be written as JSON"),
            (lambda: client.signal("t", "a", "x" * limits.MAX_PAYLOAD_BYTES), "at most"),
            (lambda: client.signal("t", "a", signal_id=""), "signal_id must not be empty"),
            (lambda: client.retry("t", from_step=""), "from_step must not be empty"),
        ):
            with pytest.raises(InvalidArgument, match=cause):
                call()
