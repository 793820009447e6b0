"""The description of the formats notices every change of bytes, and no change of names."""

import pkgutil
from enum import IntEnum
from importlib import import_module

import pytest
from msgspec import Struct, defstruct

from raftsched import core, node
from tests.compatibility.formats import ROOTS, Description, missing, moved

STATE = IntEnum("State", "OPEN CLOSED")
FIELDS = {"id": (str,), "queue": (str,), "state": (STATE,), "count": (int, 0)}


def facts(fields, name="Record", tag="record"):
    rows = [(field, *rest) for field, rest in fields.items()]
    return Description({"root": list[defstruct(name, rows, array_like=True, tag=tag)]}).facts


def breaks(current):
    released = facts(FIELDS)
    return missing(released, current) + moved(released, current)


def test_names_may_change_and_fields_may_be_added_last():
    renamed = {f"new_{field}": rest for field, rest in FIELDS.items()}
    assert breaks(facts(renamed, name="Other")) == []
    assert breaks(facts(FIELDS | {"more": (bytes, b"")})) == []
    assert breaks(facts(FIELDS | {"state": (IntEnum("Phase", "BEGUN ENDED LOST"),)})) == []


@pytest.mark.parametrize(
    "current",
    [
        pytest.param(facts(FIELDS, tag="other"), id="tag"),
        pytest.param(facts(FIELDS | {"id": (bytes,)}), id="type"),
        pytest.param(facts(FIELDS | {"count": (int, 1)}), id="default"),
        pytest.param(facts(FIELDS | {"count": (int,)}), id="required"),
        pytest.param(facts({"queue": (str,)} | FIELDS), id="fields swapped"),
        pytest.param(facts(dict(list(FIELDS.items())[:-1])), id="field dropped"),
        pytest.param(facts(FIELDS | {"state": (IntEnum("S", "CLOSED OPEN"),)}), id="enum swapped"),
        pytest.param(facts(FIELDS | {"state": (IntEnum("S", "OPEN"),)}), id="value dropped"),
    ],
)
def test_a_change_of_bytes_is_noticed(current):
    assert breaks(current) != []


def test_every_struct_of_the_server_is_described():
    modules = [
        import_module(found.name)
        for package in (core, node)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    structs = {
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type(Struct)) and kind.__module__ == module.__name__
    }
    bases = {kind for kind in structs if kind.__subclasses__()}
    assert structs - bases - Description(ROOTS).structs == set(), "add a row to ROOTS"
