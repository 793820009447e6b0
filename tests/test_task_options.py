"""The places that must spell out a task option by hand agree with the table of options."""

from datetime import timedelta
from typing import get_args, get_type_hints

import pytest

from raftsched.cli.common.setting_kinds import QUEUE
from raftsched.client.tasks.options import CHOICES, RunOptions, options_in, options_message
from raftsched.client.tenancy.options import QueueOptions
from raftsched.client.tenancy.records import QueueSettings
from raftsched.core.catalog.settings import Defaults
from raftsched.core.tasks.defaults import DEFAULTABLE_FIELDS
from raftsched.core.tasks.spec import Spec
from raftsched.errors import InvalidArgument
from raftsched.gateway.services.tasks.specs import options_of, spec_for
from raftsched.task_options import OPTIONS, Kind
from raftsched.v1.task_pb2 import TaskOptions

each_option = pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)

PYTHON_TYPES = {
    Kind.NAME: str,
    Kind.TEXT: str,
    Kind.CHOICE: str,
    Kind.COUNT: int,
    Kind.FRACTION: float,
    Kind.DURATION: timedelta,
    Kind.FLAG: bool,
}
SAMPLES = {
    Kind.NAME: "other",
    Kind.TEXT: "text/plain",
    Kind.COUNT: 7,
    Kind.FRACTION: 0.25,
    Kind.DURATION: timedelta(seconds=7),
    Kind.FLAG: True,
    Kind.LABELS: {"team": "billing"},
    Kind.HEADERS: {"request-id": "r1"},
}
FIELDS_THAT_ARE_NOT_OPTIONS = {"tenant", "type", "keyed", "unset", "compared", "failure"}


def assert_same_names(declared, where, expected=OPTIONS):
    missing, extra = set(expected) - set(declared), set(declared) - set(expected)
    assert not missing, f"add {sorted(missing)} to {where}"
    assert not extra, f"{where} has {sorted(extra)}, which raftsched/task_options.py lacks"


def stored_and_read_back(message):
    return options_in(options_of(spec_for("tenant", "type", message.SerializeToString(), False)))


def test_the_proto_declares_every_option():
    assert_same_names(TaskOptions.DESCRIPTOR.fields_by_name, "TaskOptions in task.proto")


def test_the_sdk_declares_every_option_with_its_type():
    hints = get_type_hints(RunOptions)
    assert_same_names(hints, "RunOptions in raftsched/client/tasks/options.py")
    for name, option in OPTIONS.items():
        if expected := PYTHON_TYPES.get(option.kind):
            assert expected in get_args(hints[name]), f"RunOptions.{name} must take {expected}"


def test_the_sdk_has_an_enumeration_for_every_choice():
    choices = {name: each.choices for name, each in OPTIONS.items() if each.kind is Kind.CHOICE}
    assert {name: tuple(members) for name, members in CHOICES.items()} == choices


def test_the_spec_stores_every_option():
    assert_same_names(
        set(Spec.__struct_fields__) - FIELDS_THAT_ARE_NOT_OPTIONS,
        "Spec in raftsched/core/tasks/spec.py",
        [option.spec_field for option in OPTIONS.values()],
    )


@each_option
def test_an_unset_option_has_the_default_in_the_table(option):
    value = stored_and_read_back(TaskOptions())[option.name]
    if option.kind is Kind.DURATION:
        value //= timedelta(microseconds=1)
    expected = {} if option.kind is Kind.LABELS else option.default
    assert value == expected, f"Spec.{option.spec_field} has another default than the table"


@each_option
def test_an_option_comes_back_as_it_was_submitted(option):
    value = option.choices[1] if option.choices else SAMPLES[option.kind]
    assert value != option.default
    assert stored_and_read_back(options_message({option.name: value}))[option.name] == value


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.limit])
def test_the_sdk_and_the_gateway_both_hold_an_option_to_its_limit(name):
    option = OPTIONS[name]
    unit = "x" if option.kind is Kind.TEXT else 1
    most, too_much = {name: unit * option.limit}, {name: unit * (option.limit + 1)}
    assert stored_and_read_back(options_message(most))[name] == most[name]
    with pytest.raises(InvalidArgument, match=f"{name} must be .*{option.limit}"):
        options_message(too_much)
    with pytest.raises(InvalidArgument, match=f"{name} must be .*{option.limit}"):
        stored_and_read_back(TaskOptions(**too_much))


def test_a_queue_can_set_exactly_the_options_with_a_queue_default():
    expected = [name for name, option in OPTIONS.items() if option.queue_default]
    for where, names in {
        "the SDK's QueueOptions": QueueOptions.__annotations__,
        "the SDK's QueueSettings": QueueSettings.__dataclass_fields__,
        "raftctl's QUEUE settings": QUEUE.settings,
    }.items():
        assert_same_names(OPTIONS.keys() & names, where, expected)
    assert_same_names(
        set(Defaults.__struct_fields__) - {"jitter_us"}, "core's Defaults", DEFAULTABLE_FIELDS
    )


def test_the_stored_bits_of_unset_options_keep_their_meaning():
    assert DEFAULTABLE_FIELDS[:7] == (
        "max_attempts",
        "doubling_backoff",
        "retry_delay_us",
        "max_retry_delay_us",
        "retry_jitter",
        "timeout_us",
        "retention_us",
    ), "add a new option at the end of the table"
