"""Work that no commit waits for is done in batches, and is never put off for long."""

import pytest
from msgspec import Struct, msgpack

from raftsched.consensus.messages import Accepted, Append
from raftsched.consensus.progress import MAX_WAITING_BYTES, MAX_WAITING_ENTRIES
from raftsched.consensus.replica import BATCH_BYTES, MAX_STEP_ENTRIES
from raftsched.consensus.spares import PATIENCE_S, RACE_BEATS
from tests.consensus.rig import A, B, C, D, E, Group


@pytest.fixture
def group():
    """A leads, B answers at once, and C is the spare."""
    group = Group.led_by_a(in_batches=True)
    commit(group, b"first")
    assert group[C].is_waiting
    group.run(0.3)
    group.sent.clear()
    return group


def commit(group, *values):
    for value in values:
        group.propose(A, value)
        group.settle()


def answers_of(group, member):
    return sum(by == member and isinstance(message, Accepted) for by, _, message in group.sent)


def beat(group, member):
    group[member].beat()
    group.step(member)
    group.settle()


def test_a_spare_stores_and_answers_once_for_a_heartbeats_entries(group):
    commit(group, b"1", b"2", b"3")
    assert group.values(A)[-3:] == [b"1", b"2", b"3"]
    assert (answers_of(group, B), answers_of(group, C)) == (3, 0)
    beat(group, A)
    assert answers_of(group, C) == 1
    assert group.values(C) == group.values(A)


def test_five_voters_have_two_spares():
    group = Group.led_by_a((A, B, C, D, E), in_batches=True)
    commit(group, b"1")
    assert group.values(A) == [b"1"]
    assert sum(group[member].is_waiting for member in (B, C, D, E)) == 2


@pytest.mark.parametrize(
    "values", [[b"x"] * (MAX_WAITING_ENTRIES + 1), [bytes(MAX_WAITING_BYTES // 2)] * 2]
)
def test_a_spare_is_never_far_behind(group, values):
    commit(group, *values)
    assert answers_of(group, C) == 1
    assert group[A].match_index(C) == group[A].last_index


def test_a_spare_takes_the_place_of_a_follower_that_is_late(group):
    group.delay_syncs(B)
    commit(group, b"1")
    assert b"1" not in group.values(A)
    group.now += 1.01 * PATIENCE_S
    assert group.is_due(A)
    group.step(A)
    group.settle()
    assert group.values(A)[-1] == b"1"
    commit(group, b"2")
    assert group.values(A)[-1] == b"2"


def test_a_prompt_answer_leaves_no_timer(group):
    commit(group, b"1")
    group.now += 2 * PATIENCE_S
    assert not group.is_due(A)


def test_a_spare_that_has_become_the_quicker_is_found(group):
    for _ in range(RACE_BEATS):
        beat(group, A)
    group.propose(A, b"1")
    group.exchange(A, C)
    group.settle()
    commit(group, b"2")
    assert (group[B].is_waiting, group[C].is_waiting) == (True, False)


def test_a_spare_has_every_entry_once_its_leader_is_lost(group):
    commit(group, b"1")
    group[C].suspect(A)
    assert group[C].last_index == group[A].last_index


def test_a_spare_has_every_entry_soon_after_its_leader_falls_silent(group):
    commit(group, b"1")
    group.isolate(A)
    beat(group, C)
    beat(group, C)
    assert group.hosts[C].disk.entries[group[A].last_index].data == b"1"


def test_a_spare_drops_what_waited_once_its_term_has_passed(group):
    commit(group, b"1")
    group.isolate(C)
    group[C].renew_term()
    group[C].suspect(A)
    assert group[C].last_index == group[A].last_index - 1


def test_the_lead_passes_to_a_spare_without_delay(group):
    commit(group, b"1")
    group[A].transfer_to(C)
    group.step(A)
    group.settle()
    assert group.leader == C
    assert group.values(C)[-1] == b"1"


def test_a_spare_confirms_a_read_without_delay(group):
    commit(group, b"1")
    group.isolate(B)
    ticket = group.read(A)
    group.step(A)
    group.settle()
    assert group[A].confirmed_read == ticket


def test_a_follower_applies_at_its_heartbeat(group):
    commit(group, b"1", b"2", b"3")
    assert group.values(B) == [b"first"]
    beat(group, B)
    assert group.values(B) == [b"first", b"1", b"2"]  # The next message tells of the last commit.


@pytest.mark.parametrize("values", [[b"x"] * MAX_STEP_ENTRIES, [bytes(BATCH_BYTES)]])
def test_a_follower_acknowledges_before_it_applies_a_full_batch(group, values):
    commit(group, *values)
    group.delay_syncs(B)
    group.propose(A, b"last")
    group.deliver(A, B)
    assert group.values(B) == [b"first"]
    group.sync(B)
    assert group.values(B) == [b"first", *values]


def test_a_follower_that_has_lost_its_leader_applies_at_once(group):
    commit(group, b"1", b"2")
    group[B].suspect(A)
    group.step(B)
    assert group.values(B)[-1] == b"1"


def test_a_leaders_own_sync_calls_for_a_step_only_if_a_follower_was_quicker(group):
    group.delay_syncs(A)
    for value, is_follower_quicker in (b"1", False), (b"2", True):
        group.propose(A, value)
        if is_follower_quicker:
            group.settle()
        group[A].synced(group.hosts[A].disk.sync_one())
        assert group[A].awaits_followers != is_follower_quicker
        group.settle()


def test_the_first_release_reads_an_append_that_can_wait():
    class OldAppend(Struct, array_like=True, tag="a"):
        term: int
        serial: int
        previous_index: int
        previous_term: int
        commit_index: int
        entries: list

    old = OldAppend(1, 2, 3, 4, 5, [])
    assert msgpack.decode(msgpack.encode(Append(1, 2, 3, 4, 5, [], True)), type=OldAppend) == old
    assert not msgpack.decode(msgpack.encode(old), type=Append).can_wait
