"""The schedules on which pysyncobj alone goes wrong, numbered as in docs/consensus.md.

The rig fails any test in which replicas diverge, a term has two leaders or a read is stale.
"""

import pickle
import random

import psutil
import pytest

from raftsched.consensus import BrokenInvariant, Entry, Membership
from raftsched.consensus.messages import Accepted, Append, Rejected, Vote
from raftsched.consensus.progress import WINDOW_BYTES, WINDOW_ENTRIES
from raftsched.errors import InvalidArgument, Unavailable
from raftsched.limits import MAX_ENTRY_BYTES, MIB
from tests.consensus.rig import A, B, C, D, E, Group

FIVE = (A, B, C, D, E)


def entries_in(messages):
    return [entry for message in messages for entry in getattr(message, "entries", ())]


def test_01_an_acknowledged_entry_survives_a_power_loss_on_every_node():
    group = Group.led_by_a()
    group.delay_syncs(A, B, C)
    group.propose(A, b"x")
    group.settle()
    assert group.values(A) == []

    group.sync(A)
    group.sync(B)
    group.settle()
    assert group.values(A) == [b"x"]

    for member in A, B, C:
        group.restart(member)
    group.resume_syncs(A, B, C)
    group.run(5)
    assert [group.values(member) for member in (A, B, C)] == [[b"x"]] * 3


def test_02_a_repeated_append_does_not_truncate_what_follows_it():
    group = Group.led_by_a()
    group.isolate(C)
    group.propose(A, b"w", b"x", b"y", b"z")
    appends = group.take(A, B)
    group.hand(A, B, appends)
    group.deliver(B, A)
    assert group.values(A) == [b"w", b"x", b"y", b"z"]

    group.hand(A, B, appends[1:2])
    group.crash(A)
    group.heal()
    group.elect(B, [C])
    group.run(0.3)
    assert group.values(B) == group.values(C) == [b"w", b"x", b"y", b"z"]


def test_03_acknowledgements_from_an_old_term_commit_nothing():
    group = Group.led_by_a(FIVE)
    group.isolate(A, B)
    group.propose(A, b"a1", b"a2", b"a3")
    group.deliver(A, B)
    stalled_acks = group.take(B, A)

    group.elect(C, [D, E])
    group.heal()
    group.isolate(B)
    group.run(0.3)
    group.elect(A, [D, E])
    # The new term runs until it has used the serials that the old acknowledgements repeat.
    group.run(1)
    assert group.sent[-1][2].serial > stalled_acks[-1].serial
    group.isolate(A, D)
    group.propose(A, b"x")
    group.settle()
    assert stalled_acks[-1].match_index == group[A].last_index

    group.hand(B, A, stalled_acks)
    assert group.values(A) == []


@pytest.mark.parametrize("is_trim_synced", [False, True])
def test_04_a_crash_around_a_trim_keeps_the_tail_of_the_log(is_trim_synced):
    group = Group.led_by_a()
    group.propose(A, b"a", b"b")
    group.run(0.3)
    group.isolate(C)
    group.propose(A, b"x")
    group.exchange(A, B)
    assert group.values(A) == [b"a", b"b", b"x"]

    group.delay_syncs(B)
    group.trim(B)
    if is_trim_synced:
        group.sync(B)
    group.crash(A)
    group.restart(B)
    group.resume_syncs(B)
    assert group[B].first_index == (4 if is_trim_synced else 1)
    group.heal()
    group.elect(B, [C])
    group.run(0.3)
    assert group.values(B) == group.values(C) == [b"a", b"b", b"x"]


def test_05_a_commit_index_covers_only_the_verified_part_of_the_log():
    group = Group.led_by_a()
    group.isolate(A)
    group.propose(A, b"stale1", b"stale2")
    group.elect(B, [C])
    group.propose(B, b"b1", b"b2")
    group.settle()

    # A hears how far B has committed before it hears of any of B's entries.
    ping = Append(group[B].term, 1, 2, 1, group[B].commit_index, [])
    group.hand(B, A, [ping])
    assert group[A].commit_index == 2

    group.trim(B)
    group.heal()
    group.run(0.3)
    assert group.values(A) == []
    assert group[B].needs_checkpoint() == [A]
    group.install(A, group.checkpoint(B))
    assert group.values(A) == [b"b1", b"b2"]


def test_06_a_minority_cannot_shrink_the_group_until_it_is_a_majority():
    group = Group.led_by_a(FIVE)
    group.isolate(A, B)
    assert not group[A].change_membership(Membership((A, B, E)))
    assert group[A].change_membership(Membership((A, B, D, E)))
    group.step(A)
    group.settle()
    assert not group[A].change_membership(Membership((A, B, E)))

    group.propose(A, b"x")
    group.elect(C, [D, E])
    group.propose(C, b"y")
    group.settle()
    assert (group.values(A), group.values(C)) == ([], [b"y"])


def test_06_a_new_leader_changes_nothing_before_it_commits_in_its_term():
    group = Group.led_by_a()
    group.elect(B, [C])
    assert not group[B].change_membership(Membership((B, C)))
    group.settle()
    assert group[B].change_membership(Membership((B, C)))


def test_06_the_newest_membership_in_the_log_rules_through_a_restart_until_it_is_replaced():
    group = Group.led_by_a(FIVE)
    group.isolate(A, B)
    group[A].change_membership(Membership((A, B, C, D)))
    group.step(A)
    group.settle()
    group.restart(B)
    assert group[B].membership.voters == (A, B, C, D)

    group.elect(C, [D, E])
    group.heal()
    group.run(0.3)
    assert group[B].membership.voters == FIVE


@pytest.mark.parametrize("size", [0, 60_000, 70_000, MIB, MAX_ENTRY_BYTES])
def test_07_an_entry_of_any_allowed_size_is_replicated(size):
    group = Group.led_by_a()
    value = random.Random(size).randbytes(size)
    group.propose(A, value, b"after")
    group.run(0.3)
    assert group.values(B) == [value, b"after"]


def test_07_a_larger_entry_is_refused():
    group = Group.led_by_a()
    with pytest.raises(InvalidArgument, match="more than"):
        group[A].propose(bytes(MAX_ENTRY_BYTES + 1))
    assert group[A].last_index == 2


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("an entry was unpickled",)


@pytest.mark.parametrize("library_kind", [b"\x00", b"\x02", b"\x03"])
def test_08_nothing_is_unpickled(library_kind):
    group = Group.led_by_a()
    command = library_kind + pickle.dumps(Bomb())
    group.hand(A, B, [Append(1, 1, 2, 1, 2, [Entry(3, 1, command)])])
    assert group[B].last_index == 2

    group.propose(A, command, command[1:])
    group.run(0.3)
    assert group.values(B) == [command, command[1:]]


def test_08_an_entry_of_the_librarys_kind_on_disk_stops_the_replica_unread():
    group = Group.led_by_a([A])
    group.hosts[A].disk.entries[3] = Entry(3, 1, b"\x00" + pickle.dumps(Bomb()))
    group.restart(A)
    with pytest.raises(BrokenInvariant, match="pickle"):
        group.step(A)


def test_09_a_follower_that_cannot_hear_the_leader_disturbs_nobody():
    group = Group.led_by_a()
    group.cut(A, C)
    group.run(10)
    assert group.leader == A
    assert [group[member].term for member in (A, B, C)] == [1, 1, 1]


def test_09_an_isolated_leader_serves_no_read_and_steps_down():
    group = Group.led_by_a()
    group.isolate(A)
    group.elect(B, [C])
    group.propose(B, b"x")
    group.settle()

    ticket = group.read(A)
    group.run(2.1)
    assert group[A].confirmed_read < ticket
    assert not group[A].is_leader


def test_09_a_repeated_vote_counts_once():
    group = Group(FIVE)
    group[A].campaign_soon()
    group.step(A)
    group.exchange(A, B)
    group.exchange(A, C)
    group.deliver(A, B)
    assert group.take(B, A) == [Vote(1)]

    group.hand(B, A, [Vote(1), Vote(1)])
    assert not group[A].is_leader
    group.exchange(A, C)
    assert group[A].is_leader


def test_10_the_library_runs_no_command_so_none_can_wedge_it():
    group = Group.led_by_a()
    group.propose(A, b"\xff not a command", b"x")
    group.run(0.3)
    assert group.values(C) == [b"\xff not a command", b"x"]


def test_10_a_checkpoint_is_acknowledged_only_once_it_is_installed():
    group = Group.led_by_a()
    group.isolate(C)
    group.propose(A, b"a", b"b")
    group.settle()
    group.trim(A)
    group.heal()
    checkpoint = group.checkpoint(A)

    # The transfer turns out to be corrupt, so C's host never installs it.
    assert group[C].wants_checkpoint(checkpoint[0])
    group.run(0.5)
    assert (group[A].match_index(C), group[A].needs_checkpoint()) == (2, [C])

    group.install(C, checkpoint)
    group.run(0.3)
    assert (group[A].match_index(C), group[A].needs_checkpoint()) == (4, [])


def test_11_a_restart_resumes_from_the_applied_index():
    group = Group.led_by_a()
    group.propose(A, b"a", b"b")
    group.run(0.3)
    group.flush(B)
    group.propose(A, b"c")
    group.run(0.3)

    group.restart(B)
    assert group[B].commit_index == 4
    group.run(0.3)
    assert group.values(B) == [b"a", b"b", b"c"]


def test_12_a_commit_waits_for_no_timer_and_a_replica_opens_no_descriptor():
    descriptors = psutil.Process().num_fds()
    group = Group.led_by_a()
    assert psutil.Process().num_fds() <= descriptors

    group.propose(A, b"x")
    group.exchange(A, B)
    assert group.values(A) == [b"x"]


def test_13_rejections_of_an_abandoned_pipeline_are_ignored():
    group = Group.led_by_a()
    group.isolate(A)
    group.propose(A, b"stale")
    group.elect(B, [C])
    group.propose(B, b"b1", b"b2")
    group.settle()
    group.restart(B)
    group.elect(C, [B])
    group.heal()
    group.propose(C, b"c1", b"c2", b"c3")

    # A lacks entries, so it rejects all three appends. The probe that follows finds its conflict.
    group.deliver(C, A)
    first, *later = group.take(A, C)
    assert [type(answer) for answer in (first, *later)] == [Rejected] * 3
    group.hand(A, C, [first])
    group.exchange(C, A)
    useful = group.take(C, A)
    group.hand(A, C, later)
    assert group.take(C, A) == []

    group.hand(C, A, useful)
    group.run(0.3)
    assert group.values(A) == [b"b1", b"b2", b"c1", b"c2", b"c3"]


def test_14_a_follower_forwards_no_proposal():
    group = Group.led_by_a()
    with pytest.raises(Unavailable):
        group[B].propose(b"x")
    group.step(B)
    assert group.take(B, A) == []


def test_15_a_repeated_checkpoint_wipes_nothing():
    group = Group.led_by_a()
    group.isolate(C)
    group.propose(A, b"a", b"b")
    group.settle()
    group.trim(A)
    checkpoint = group.checkpoint(A)
    group.heal()
    group.isolate(B)
    assert group.install(C, checkpoint)
    group.propose(A, b"x")
    group.run(0.3)
    assert group.values(A) == [b"a", b"b", b"x"]

    assert not group.install(C, checkpoint)
    with pytest.raises(BrokenInvariant, match="not wanted"):
        group[C].restore(checkpoint[0])
    group.crash(A)
    group.heal()
    group.elect(C, [B])
    group.run(0.3)
    assert group.values(B) == [b"a", b"b", b"x"]


def test_15_a_checkpoint_is_not_wanted_where_the_log_has_its_entry_uncommitted():
    group = Group.led_by_a()
    group.propose(A, b"a", b"x")
    group.deliver(A, C)
    group.deliver(A, B, 1)
    group.deliver(B, A)
    position, _ = group.checkpoint(A)
    assert group[C].commit_index < position.index < group[C].last_index
    assert not group[C].wants_checkpoint(position)


def test_16_each_entry_is_sent_once_however_many_acknowledgements_are_in_flight():
    group = Group.led_by_a()
    sent = []
    for n in range(200):
        group.propose(A, b"%d" % n)
        appends = group.take(A, B)
        sent += entries_in(appends)
        group.hand(A, B, appends)
        if len(group.links[B, A]) > 16:
            assert isinstance(group.links[B, A][0], Accepted)
            group.deliver(B, A, 1)
    assert [entry.index for entry in sent] == list(range(3, 203))


@pytest.mark.parametrize(
    ("size", "count", "window"),
    [(1, WINDOW_ENTRIES + 50, WINDOW_ENTRIES), (MIB // 4 - 1, 30, WINDOW_BYTES // (MIB // 4))],
)
def test_16_a_silent_peer_is_sent_one_window_and_no_more(size, count, window):
    group = Group.led_by_a()
    for _ in range(count):
        group[A].propose(bytes(size))
    group.step(A)
    group.run(0.5, among=[A, C])
    appends = group.take(A, B)
    assert len(entries_in(appends)) == window
    assert max(sum(len(entry.command) for entry in append.entries) for append in appends) <= MIB

    group.hand(A, B, appends)
    group.run(0.3)
    assert len(group.values(B)) == count
