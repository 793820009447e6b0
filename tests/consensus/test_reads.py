"""A read is confirmed by a quorum that answers after it began."""

import pytest

from raftsched.consensus.replica import MAX_STEP_ENTRIES
from raftsched.errors import Unavailable
from tests.consensus.rig import A, B, C, Group


def test_reads_begun_before_one_step_share_one_round():
    group = Group.led_by_a()
    tickets = [group.read(A) for _ in range(3)]
    group.step(A)
    assert tickets == [1, 2, 3]
    assert (len(group.links[A, B]), group[A].confirmed_read) == (1, 0)
    group.exchange(A, B)
    assert group[A].confirmed_read == 3


def test_an_answer_to_an_earlier_message_confirms_nothing():
    group = Group.led_by_a()
    first = group.read(A)
    group.step(A)
    group.deliver(A, B)
    group.read(A)
    group.deliver(B, A)
    assert group[A].confirmed_read == first


def test_a_read_whose_pings_are_lost_is_confirmed_by_the_next_beats():
    group = Group.led_by_a()
    ticket = group.read(A)
    group.step(A)
    group.take(A, B)
    group.take(A, C)
    group.run(0.25)
    assert group[A].confirmed_read == ticket


def test_a_new_leader_confirms_no_read_before_it_has_applied_what_the_old_one_committed():
    group = Group.led_by_a()
    group.propose(A, b"x")
    group.exchange(A, B)
    group.take(A, C)
    group.crash(A)
    group.elect(B, [C])
    ticket = group.read(B)
    group.step(B)
    group.exchange(B, C)
    assert group[B].confirmed_read < ticket
    group.settle()
    assert (group[B].confirmed_read, group.values(B)) == (ticket, [b"x"])


def test_a_sole_voter_confirms_at_the_step_that_hands_out_the_last_committed_entry():
    group = Group.led_by_a([A])
    replica = group[A]
    for _ in range(2 * MAX_STEP_ENTRIES + 1):
        replica.propose(b"x")
    replica.synced(replica.step().write.number)
    replica.step()
    ticket = replica.begin_read()
    assert replica.step().more
    assert replica.confirmed_read < ticket
    assert not replica.step().more
    assert replica.confirmed_read == ticket


def test_a_follower_begins_no_read():
    with pytest.raises(Unavailable):
        Group.led_by_a()[B].begin_read()
