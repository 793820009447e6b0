import pytest

from tests.compatibility.formats import missing, moved
from tests.compatibility.surface import SURFACES, released


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_that_was_released_is_gone_or_changed(name):
    current = list(SURFACES[name]())
    assert missing(released(name), current) == []
    assert moved(released(name), current) == []


@pytest.mark.parametrize("name", SURFACES)
def test_what_is_new_has_been_frozen(name):
    assert missing(SURFACES[name](), released(name)) == [], "run `make freeze`"
