"""Who leads, how soon, and what must not unseat a leader."""

import pytest

from raftsched.consensus import Membership
from raftsched.consensus.messages import PreVoteRequest, TimeoutNow
from tests.consensus.rig import A, B, C, D, E, Group


def seconds_to_a_leader(group):
    start = group.now
    group.run(5, until=lambda: group.leader and group[group.leader].is_settled)
    return group.now - start


def test_a_sole_voter_leads_from_its_first_step():
    group = Group([A])
    group.step(A)
    assert group[A].is_settled


@pytest.mark.parametrize("seed", range(5))
def test_a_silent_leader_is_replaced_after_an_election_timeout(seed):
    group = Group.led_by_a(seed=seed)
    group.crash(A)
    assert 0.8 < seconds_to_a_leader(group) < 2.1


@pytest.mark.parametrize("voters", [(A, B, C), (A, B, C, D, E)])
@pytest.mark.parametrize("seed", range(5))
def test_a_suspected_leader_is_replaced_at_once_in_one_term(voters, seed):
    group = Group.led_by_a(voters, seed)
    group.crash(A)
    for member in voters[1:]:
        group[member].suspect(A)
    assert seconds_to_a_leader(group) < 0.05
    assert group[group.leader].term == 2


@pytest.mark.parametrize(("early", "late"), [(B, C), (C, B)])
def test_a_follower_that_suspects_first_tries_again_soon(early, late):
    group = Group.led_by_a()
    group.propose(A, b"only the early follower has this")
    group.deliver(A, early)
    group.take(A, late)
    group.crash(A)
    group[early].suspect(A)
    group.run(0.15)
    assert group.leader is None

    group[late].suspect(A)
    assert seconds_to_a_leader(group) < 0.25
    assert group.leader == early


def test_two_that_ask_for_pre_votes_at_once_do_not_split_the_vote():
    group = Group()
    group.crash(A)
    for member in B, C:
        group[member].campaign_soon()
        group.step(member)
    group.settle()
    assert (group.leader, group[C].term) == (C, 1)


def test_a_split_vote_is_tried_again_soon():
    group = Group.led_by_a()
    group.crash(A)
    for member in B, C:
        group.hand(A, member, [TimeoutNow(1)])
    group.settle()
    assert (group.leader, group[B].term, group[C].term) == (None, 2, 2)
    assert seconds_to_a_leader(group) < 0.45


def test_an_election_ends_though_syncs_take_longer_than_a_quick_retry():
    group = Group.led_by_a()
    group.crash(A)
    group.delay_syncs(B, C)
    group[B].suspect(A)
    group[C].suspect(A)
    for _ in range(12):
        group.run(0.4)
        group.sync(B)
        group.sync(C)
    assert group[group.leader].is_settled


def test_a_false_suspicion_is_harmless_and_ends_when_the_leader_is_heard():
    group = Group.led_by_a()
    group[B].suspect(A)
    group[C].suspect(B)
    assert (group[B].leader, group[C].leader) == (None, A)
    group.run(0.09, among=[B, C])
    group.run(0.3)
    assert (group.leader, group[B].leader, group[B].term) == (A, A, 1)

    group.sent.clear()
    group.run(3)
    assert not any(isinstance(message, PreVoteRequest) for _, _, message in group.sent)


def test_the_preferred_leader_wins_though_its_peers_start_late():
    group = Group()
    group.crash(B)
    group.crash(C)
    group[A].campaign_soon()
    group.run(3)
    group.start(B)
    group.start(C)
    assert seconds_to_a_leader(group) < 0.25
    assert (group.leader, group[A].term) == (A, 1)


def test_a_preferred_leader_that_restarts_leaves_a_live_leader_alone():
    group = Group.led_by_a()
    group.restart(B)
    group[B].campaign_soon()
    group.step(B)
    group.settle()
    group.run(1)
    assert (group.leader, group[B].leader, group[B].term) == (A, A, 1)


def test_a_stall_of_every_process_starts_no_election():
    group = Group.led_by_a()
    group.now += 30
    for member in B, C, A:
        group.step(member)
    group.settle()
    group.run(3)
    assert (group.leader, group[A].term) == (A, 1)


def test_a_leader_that_stalls_all_the_time_still_steps_down_without_a_quorum():
    group = Group.led_by_a()
    group.isolate(A)
    for _ in range(3):
        group.now += 1.5
        group.step(A)
    assert not group[A].is_leader


def test_a_transfer_waits_for_the_successor_to_catch_up():
    group = Group.led_by_a()
    group.propose(A, b"x")
    group.take(A, B)
    group[A].transfer_to(B)
    group.step(A)
    assert not group[A].accepts_proposals
    assert group.take(A, B) == []

    group.run(0.3)
    assert (group.leader, group[A].leader, group.values(B)) == (B, B, [b"x"])


def test_a_transfer_to_a_dead_replica_is_given_up():
    group = Group.led_by_a()
    group.crash(B)
    group[A].transfer_to(B)
    group.run(0.9)
    assert not group[A].accepts_proposals
    group.run(0.12)
    assert group[A].accepts_proposals


@pytest.mark.parametrize("target", [A, D, E], ids=["itself", "a learner", "a stranger"])
def test_a_transfer_goes_only_to_another_voter(target):
    group = Group.led_by_a()
    group[A].change_membership(Membership((A, B, C), (D,)))
    group[A].transfer_to(target)
    assert group[A].accepts_proposals
