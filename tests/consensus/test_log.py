"""Trimming, checkpoints, restarts, and what goes to the host and over the links."""

import random

import pytest

from raftsched.consensus import Ballot, BrokenInvariant, Entry, Position, Replica, Timeouts
from raftsched.consensus.messages import Accepted, Append, NewerTerm, Rejected, Vote
from raftsched.limits import MIB
from tests.consensus.rig import A, B, C, D, E, Group


def test_sizes_follow_proposals_commits_and_trims():
    group = Group.led_by_a()
    group.propose(A, *[bytes(99)] * 10)
    replica = group[A]
    assert (replica.log_bytes, replica.uncommitted_bytes, replica.trim_point(0)) == (1001, 1000, 2)
    group.settle()
    assert replica.uncommitted_bytes == 0
    assert [replica.trim_point(keep) for keep in (0, 300, 5000)] == [12, 9, 1]

    group.trim(A, keep_bytes=300)
    assert (replica.first_index, replica.log_bytes) == (9, 300)
    assert sorted(group.hosts[A].disk.entries) == [9, 10, 11, 12]


def test_a_trim_past_the_applied_index_is_a_broken_invariant():
    group = Group.led_by_a()
    group.propose(A, b"x")
    with pytest.raises(BrokenInvariant, match="cannot trim"):
        group[A].trim(3)


@pytest.mark.parametrize(
    ("sizes", "counts"), [([1] * 18, [8, 8, 2]), ([2 * MIB, MIB // 3, MIB // 3, MIB], [1, 2, 1])]
)
def test_a_step_hands_out_a_bounded_batch(sizes, counts):
    replica = Group.led_by_a([A])[A]
    for size in sizes:
        replica.propose(bytes(size))
    replica.synced(replica.step().write.number)
    steps = [replica.step() for _ in counts]
    assert [len(step.committed) for step in steps] == counts
    assert [step.more for step in steps] == [True, True, False]


def test_a_commit_is_announced_by_no_message_of_its_own():
    group = Group.led_by_a()
    group.sent.clear()
    group.propose(A, b"x")
    group.settle()
    assert [type(message) for _, _, message in group.sent] == [Append, Append, Accepted, Accepted]
    assert (group.values(A), group.values(B)) == ([b"x"], [])


def test_a_beat_pings_only_peers_to_which_nothing_went_since_the_last():
    group = Group.led_by_a()
    group.propose(A, b"x")
    group.settle()
    pings = []
    for _ in range(3):
        group[A].beat()
        group.step(A)
        pings.append(len(group.take(A, B)))
    assert pings == [0, 1, 1]


def with_c_behind_the_trim():
    group = Group.led_by_a()
    group.isolate(C)
    group.propose(A, b"a", b"b")
    group.settle()
    group.trim(A)
    group.heal()
    group.run(0.3)
    assert group[A].needs_checkpoint() == [C]
    return group


def test_a_peer_that_stops_answering_needs_no_checkpoint():
    group = with_c_behind_the_trim()
    group.crash(C)
    group.run(1.1)
    assert group[A].needs_checkpoint() == []
    assert [group[A].is_responsive(member) for member in (A, B, C)] == [True, True, False]


def test_the_leader_resumes_after_a_checkpoint_newer_than_its_first_entry():
    group = with_c_behind_the_trim()
    group.propose(A, b"c")
    group.settle()
    group.install(C, group.checkpoint(A))
    group.propose(A, b"d")
    group.run(0.4)
    assert (group.values(C), group[A].needs_checkpoint()) == ([b"a", b"b", b"c", b"d"], [])


def test_a_crash_between_installing_a_checkpoint_and_resetting_the_log_is_repaired():
    group = with_c_behind_the_trim()
    group.delay_syncs(C)
    group.install(C, group.checkpoint(A))
    group.restart(C)
    group.resume_syncs(C)
    group.propose(A, b"c")
    group.run(0.4)
    assert group.values(C) == [b"a", b"b", b"c"]
    assert sorted(group.hosts[C].disk.entries) == [4, 5]


@pytest.mark.parametrize("indexes", [[7, 8], [5, 6, 8]], ids=["after the state", "within"])
def test_a_stored_log_with_a_gap_is_a_broken_invariant(indexes):
    entries = [Entry(index, 1, b"\x10") for index in indexes]
    with pytest.raises(BrokenInvariant):
        Replica(
            A,
            Position(5, 1),
            Ballot(1),
            entries,
            clock=lambda: 0.0,
            random=random.Random(0),
            timeouts=Timeouts(),
        )


@pytest.mark.parametrize(
    "entries",
    [
        [Entry(3, 2, b"")],
        [Entry(3, 2, b"\x7f")],
        [Entry(4, 2, b"\x10")],
        [Entry(3, 2, b"\x10"), Entry(5, 2, b"\x10")],
        [Entry(3, 0, b"\x10")],
        [Entry(3, 3, b"\x10")],
        [Entry(3, 2, b"\x11not a membership")],
        [Entry(3, 2, b"\x11\x92\x90\x90")],
    ],
)
def test_a_malformed_append_changes_nothing(entries):
    group = Group.led_by_a()
    group.hand(C, B, [Append(2, 1, 2, 1, 2, entries)])
    assert (group[B].term, group[B].leader, group[B].last_index) == (1, A, 2)
    assert group.take(B, C) == []


@pytest.mark.parametrize(
    ("sender", "message"),
    [
        (D, Accepted(1, 1, 3)),
        (D, NewerTerm(9)),
        (E, Vote(9)),
        (A, NewerTerm(9)),
        (B, Accepted(1, 1, 99)),
        (B, Accepted(1, 10**6, 3)),
        (B, Rejected(1, 1, -5, -5)),
        (B, Rejected(1, 1, 99, 999)),
    ],
)
def test_an_answer_from_a_stranger_or_to_nothing_sent_does_no_harm(sender, message):
    group = Group.led_by_a()
    group.propose(A, b"x")
    group.hand(sender, A, [message])
    assert (group[A].is_leader, group[A].commit_index) == (True, 2)
    group.run(0.3)
    assert group.values(B) == [b"x"]
