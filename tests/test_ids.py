import pytest

from raftsched import ids
from raftsched.errors import InvalidArgument


@pytest.mark.parametrize("id", ["a", "a~~b~~c", "order/7:é", "[red]", "x" * 256, "é" * 128])
def test_a_client_may_choose(id):
    ids.check_new_id(id)
    ids.check_id(id)


@pytest.mark.parametrize(
    "id",
    ["", "a b", "a\n", "a\0b", "a\xa0b", "\ud800", "~a", "a~~", "a~~~b", "x" * 257, "é" * 129],
    ids=ascii,
)
@pytest.mark.parametrize("check", [ids.check_new_id, ids.check_id])
def test_a_malformed_id_is_refused_with_its_field_and_rule(check, id):
    with pytest.raises(InvalidArgument, match="parent must be 1 to 256 bytes") as refusal:
        check(id, "parent")
    assert len(refusal.value.message) < 200


def test_a_single_tilde_is_for_the_servers_children():
    ids.check_id("report~1")
    with pytest.raises(InvalidArgument):
        ids.check_new_id("report~1")


@pytest.mark.parametrize("name", ["", "-a", "a b", "a\n", "é", "x" * 129], ids=ascii)
def test_a_malformed_name_is_refused(name):
    with pytest.raises(InvalidArgument, match="queue must be 1 to 128"):
        ids.check_name(name, "queue")


def test_a_key_becomes_the_root_once():
    assert ids.keyed_id("k", "t") == ids.keyed_id("k", "k~~t") == "k~~t"
    with pytest.raises(InvalidArgument, match="key must be"):
        ids.keyed_id("a~~b", "t")


def test_the_slot_never_changes_between_releases_and_follows_the_root():
    family = ["remind-7", "remind-7~1", "remind-7~~other"]
    assert [ids.slot_of("default", id) for id in family] == [443] * 3
    assert list(ids.slots_of("default", family)) == [443] * 3
    assert ids.slot_of("acme", "é") == 3799


def test_new_ids_are_unique_and_well_formed():
    made = {ids.new_id() for _ in range(1000)}
    assert len(made) == 1000
    ids.check_new_id(made.pop())
