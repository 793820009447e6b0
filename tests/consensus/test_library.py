"""What the guards assume of pysyncobj. Another release fails here, by name."""

import inspect
import pickle
import random
import re
import socket
from importlib.metadata import version

import pysyncobj.syncobj
import pytest

from raftsched.consensus import Ballot, Position, library
from raftsched.consensus.log import Log
from tests.consensus.rig import A, Group


def test_the_installed_release_is_the_one_that_the_guards_were_written_for():
    assert version("pysyncobj") == library.VERSION


@pytest.mark.parametrize("name", library.PRIVATE_NAMES)
def test_the_library_has_the_private_name(name):
    engine = library.Engine(A, Log(Position(), Ballot(), []))
    assert hasattr(engine.sync_obj, name)


@pytest.mark.parametrize("name", [*library.PRIVATE_GLOBALS, *library.REPLACED_GLOBALS])
def test_the_library_has_the_global(name):
    assert hasattr(pysyncobj.syncobj, name)


def test_every_private_name_in_use_is_listed():
    source = inspect.getsource(library)
    assert set(re.findall(r"sync_obj\.(_\w+)", source)) == set(library.PRIVATE_NAMES)
    assert set(re.findall(r"_library\.(_\w+)", source)) == set(library.PRIVATE_GLOBALS)


def test_other_users_of_the_library_and_of_random_are_left_alone():
    state = random.getstate()
    Group.led_by_a()
    assert random.getstate() == state
    assert pysyncobj.syncobj.random is random
    assert pysyncobj.syncobj.pickle.loads(pickle.dumps("text")) == "text"


def test_the_library_leaves_the_socket_module_working():
    assert socket.inet_ntop(socket.AF_INET, bytes([127, 0, 0, 1])) == "127.0.0.1"
