"""Defining a command registers it, and each way of getting that wrong fails loudly."""

import subprocess
import sys
from typing import get_args

import pytest
from msgspec import Struct, ValidationError, defstruct, msgpack

from raftsched.core.machine import registry
from raftsched.core.machine.requests import Mark, PartitionCommand, Request, applies
from raftsched.core.tasks.commands import Fire, Submit
from raftsched.node.messages import PeerCall
from tests.core.rig import Partition, submission


def family(*tags):
    base = defstruct("Base", [], array_like=True)
    return base, [defstruct(f"C{n}", [], bases=(base,), tag=tag) for n, tag in enumerate(tags)]


def test_a_subclass_is_collected_without_being_listed():
    base, kinds = family("a", "b")
    assert list(get_args(registry.collect(base, lambda _: True))) == kinds


@pytest.mark.parametrize(("tags", "message"), [("aba", "C0 and C2"), (["a", None], "C1 has no")])
def test_each_request_needs_a_tag_of_its_own(tags, message):
    base, _kinds = family(*tags)
    with pytest.raises(TypeError, match=message):
        registry.check_tags(base)


def test_the_requests_of_nodes_share_no_tag_with_those_of_core():
    assert len({kind.__struct_config__.tag for kind in registry.subclasses(Request)}) > 80
    registry.check_tags(Request)


def test_a_command_has_only_one_applier():
    with pytest.raises(TypeError, match="two functions apply Submit"):
        applies(Submit)(lambda txn, command: None)
    with pytest.raises(TypeError, match="must derive from PartitionCommand"):
        applies(Mark)(lambda txn, command: None)


def test_an_unknown_command_fails_its_whole_entry():
    class Unknown(Struct, array_like=True, tag="unknown"):
        pass

    partition = Partition()
    with pytest.raises(ValidationError, match="unknown"):
        partition.apply(submission("request", "t"), Unknown())
    assert partition.seen() is None


def test_writes_travel_between_nodes_and_a_leaders_own_commands_do_not():
    def sent(request):
        return msgpack.decode(msgpack.encode(PeerCall(1, 1, request)), type=PeerCall).request

    assert sent(submit := submission("request", "t")) == submit
    with pytest.raises(ValidationError, match="fire"):
        sent(Fire([]))


COUNT = (
    "from raftsched.core.machine import registry; print(len(registry.AnyPartitionCommand.__args__))"
)
BASE = "from raftsched.core.machine.requests import PartitionCommand"
DEFINE = "class New(PartitionCommand[None], tag='{}'): pass"


def python(*lines):
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("first", ["api", "catalog.machine", "tasks.leases"])
def test_the_registry_is_complete_whatever_is_imported_first(first):
    done = python(f"import raftsched.core.{first}", COUNT)
    assert done.stdout == f"{len(list(registry.subclasses(PartitionCommand)))}\n", done.stderr


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ((DEFINE.format("new"), COUNT), "nothing applies or answers New"),
        ((DEFINE.format("fire"), COUNT), "have the same tag 'fire'"),
        ((COUNT, DEFINE.format("new")), "New is defined too late"),
    ],
)
def test_a_faulty_command_stops_the_import(lines, message):
    assert message in python(BASE, *lines).stderr
