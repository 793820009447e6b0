import pytest

from tests.compatibility.surface import SURFACES, released


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_that_was_released_is_gone_or_changed(name):
    assert sorted(released(name) - set(SURFACES[name]())) == []


@pytest.mark.parametrize("name", SURFACES)
def test_what_is_new_has_been_frozen(name):
    assert sorted(set(SURFACES[name]()) - released(name)) == [], "run `make freeze`"
