import pytest

from tests.compatibility.formats import missing, moved
from tests.compatibility.surface import SURFACES, relaxed, released


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_that_was_released_is_gone_or_changed(name):
    current = list(SURFACES[name]())
    assert missing(released(name) - relaxed(released(name), current), current) == []
    assert moved(released(name), current) == []


@pytest.mark.parametrize("name", SURFACES)
def test_what_is_new_has_been_frozen(name):
    assert missing(SURFACES[name](), released(name)) == [], "run `make freeze`"


def test_a_parameter_may_become_optional_but_none_may_become_required():
    before = ["f requires (a, b)", "g requires (a)", "h requires (a)"]
    assert relaxed(before, ["f requires (a)", "g requires (a, b)"]) == {"f requires (a, b)"}
