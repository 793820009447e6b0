"""Syncs end many steps after their writes. Nothing that depends on one may pass before it."""

import pytest

from raftsched.consensus import BrokenInvariant, Membership
from raftsched.consensus.messages import Accepted, Vote, VoteRequest
from tests.consensus.rig import A, B, C, D, E, Group


def test_a_leader_sends_before_its_own_sync_but_does_not_count_itself():
    group = Group.led_by_a()
    group.isolate(C)
    group.delay_syncs(A)
    group.propose(A, b"x", b"y")
    group.settle()
    assert (group[A].match_index(B), group[A].commit_index) == (4, 2)

    group.sync(A, writes=1)
    assert (group[A].commit_index, group.values(A)) == (3, [b"x"])


def test_a_leader_whose_disk_hangs_gives_way_to_a_quorum_that_can_do_without_it():
    group = Group.led_by_a()
    group.delay_syncs(A)
    group.propose(A, b"x")
    group.run(8)
    assert group.leader in (B, C)
    assert group.values(B) == group.values(C) == [b"x"]

    group.resume_syncs(A)
    group.run(0.3)
    assert group.values(A) == [b"x"]


def test_a_leader_whose_disk_hangs_stays_while_the_others_need_it():
    group = Group.led_by_a()
    group.isolate(C)
    group.delay_syncs(A)
    group.propose(A, b"x")
    group.run(8)
    assert group[A].is_leader


def test_a_leader_whose_disk_is_only_slow_stays():
    group = Group.led_by_a()
    group.delay_syncs(A)
    group.propose(A, b"1", b"2", b"3", b"4")
    for _ in range(4):
        group.run(2)
        group.sync(A, writes=1)
    assert (group.leader, group[A].term) == (A, 1)


def test_a_sole_voter_commits_only_what_is_synced():
    group = Group([A])
    group.delay_syncs(A)
    group.step(A)
    group.propose(A, b"x")
    assert group[A].commit_index == 1
    group.sync(A, writes=1)
    assert group[A].commit_index == 2
    group.sync(A)
    assert group.values(A) == [b"x"]


def test_a_sole_voter_tells_its_learner_nothing_in_a_term_that_it_could_forget():
    group = Group.led_by_a([A])
    group.add_host(B)
    group[A].change_membership(Membership((A,), (B,)))
    group.run(0.3)
    group.restart(A)
    group.delay_syncs(A)
    group.step(A)
    assert group[A].is_leader
    assert group.take(A, B) == []
    group.sync(A)
    assert group.take(A, B) != []


def test_a_follower_applies_a_committed_entry_only_after_its_own_sync():
    group = Group.led_by_a()
    group.delay_syncs(C)
    group.propose(A, b"x")
    group.run(0.3)
    assert (group[C].commit_index, group.values(C)) == (3, [])
    group.sync(C)
    assert group.values(C) == [b"x"]


def test_a_repeated_append_is_not_acknowledged_ahead_of_the_first():
    group = Group.led_by_a()
    group.delay_syncs(B)
    group.propose(A, b"x")
    appends = group.take(A, B)
    group.hand(A, B, appends)
    group.hand(A, B, appends)
    assert group.take(B, A) == []
    group.sync(B)
    assert group.take(B, A) == [Accepted(1, appends[0].serial, 3)]


def test_votes_and_requests_for_them_wait_for_the_ballot():
    group = Group()
    group[A].campaign_soon()
    group.step(A)
    group.deliver(A, B)
    group.delay_syncs(A, B)
    group.deliver(B, A)
    assert (group[A].term, list(group.links[A, B])) == (1, [])
    group.sync(A)
    assert list(group.links[A, B]) == [VoteRequest(1, 1, 0)]

    group.deliver(A, B)
    assert group.take(B, A) == []
    group.sync(B)
    assert group.take(B, A) == [Vote(1)]


def test_a_vote_is_remembered_through_a_restart():
    group = Group()
    group.hand(A, B, [VoteRequest(1, 1, 0)])
    group.restart(B)
    group.hand(C, B, [VoteRequest(1, 1, 0)])
    assert (group.take(B, A), group.take(B, C)) == ([Vote(1)], [])


def overwrite_b_while_it_syncs():
    """B is syncing two entries of A's when C replaces them with two of its own."""
    group = Group.led_by_a((A, B, C, D, E))
    group.isolate(A, B)
    group.delay_syncs(B)
    group.propose(A, b"a1", b"a2")
    group.deliver(A, B)
    group.heal()
    group.elect(C, [D, E])
    group.propose(C, b"c")
    group.run(0.3, among=[C, D, E])
    group.deliver(C, B)
    assert (group[B].last_index, group[B].commit_index) == (4, 4)
    return group


def test_a_sync_does_not_vouch_for_entries_that_replaced_those_it_wrote():
    group = overwrite_b_while_it_syncs()
    group.sync(B, writes=1)
    assert group.values(B) == []
    group.sync(B)
    assert group.values(B) == [b"c"]


def test_an_acknowledgement_held_across_a_change_of_term_is_dropped():
    group = overwrite_b_while_it_syncs()
    group.sync(B)
    assert group.take(B, A) == []


def test_a_leader_that_loses_entries_it_had_sent_gets_them_back():
    group = Group.led_by_a()
    group.delay_syncs(A)
    group.propose(A, b"x")
    group.settle()
    group.restart(A)
    group.resume_syncs(A)
    assert group[A].last_index == 2
    group.run(3)
    assert group.values(A) == [b"x"]


def test_a_restarted_replica_acknowledges_what_it_read_only_after_a_sync():
    group = Group.led_by_a()
    group.restart(B)
    group.delay_syncs(B)
    group.run(0.3, among=[A, C])
    group.deliver(A, B)
    assert group.take(B, A) == []
    group.sync(B)
    assert group.take(B, A) != []


def test_a_sync_of_a_write_that_was_never_made_is_a_broken_invariant():
    with pytest.raises(BrokenInvariant, match="before it was made"):
        Group()[A].synced(1)
