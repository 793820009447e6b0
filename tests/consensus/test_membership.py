"""Joining through a checkpoint, learning, promotion and removal."""

from raftsched.consensus import Membership
from raftsched.consensus.messages import TimeoutNow
from tests.consensus.rig import A, B, C, D, Group


def change(group, voters, learners=()):
    assert group[A].change_membership(Membership(voters, learners))
    group.step(A)
    group.run(0.3)


def with_learner_d():
    group = Group.led_by_a()
    group.add_host(D)
    change(group, (A, B, C), (D,))
    assert group[A].needs_checkpoint() == [D]
    assert group.install(D, group.checkpoint(A))
    group.run(0.3)
    assert group[A].needs_checkpoint() == []
    return group


def test_an_empty_replica_joins_learns_is_promoted_and_leads():
    group = with_learner_d()
    group.propose(A, b"x")
    group.run(0.3)
    assert (group[D].leader, group.values(D)) == (A, [b"x"])

    change(group, (A, B, C, D))
    group[A].transfer_to(D)
    group.run(0.3)
    assert group.leader == D


def test_a_learner_counts_toward_no_commit_and_no_read():
    group = with_learner_d()
    group.isolate(A, D)
    ticket = group.read(A)
    group.propose(A, b"x")
    group.run(0.5)
    assert group[A].match_index(D) == group[A].last_index
    assert group.values(A) == []
    assert group[A].confirmed_read < ticket
    group.run(2)
    assert not group[A].is_leader


def test_a_replica_that_is_no_voter_never_campaigns():
    group = with_learner_d()
    group.crash(A)
    group.sent.clear()
    group.hand(A, D, [TimeoutNow(1)])
    group[D].suspect(A)
    group[D].campaign_soon()
    group.run(3, among=[D])
    assert (group.sent, group[D].term, group[D].next_deadline) == ([], 1, None)


def test_a_removed_voter_does_not_disturb_the_group():
    group = Group.led_by_a()
    change(group, (A, B))
    group.run(5)
    assert (group.leader, group[A].term) == (A, 1)
    assert not group[A].is_responsive(C)


def test_a_leader_does_not_remove_itself():
    group = Group.led_by_a()
    assert not group[A].change_membership(Membership((B, C), (A,)))
    assert not group[B].change_membership(Membership((B, C)))


def test_a_demotion_that_the_leader_loses_in_a_crash_leaves_the_group_able_to_elect():
    group = Group.led_by_a((A, B))
    group.delay_syncs(A)
    change(group, (A,), (B,))
    group.restart(A)
    group.resume_syncs(A)
    group.run(5)
    assert group.leader is not None
