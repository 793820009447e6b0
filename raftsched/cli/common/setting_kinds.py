"""The tables of settings for tenants, queues and task types, which flags and files both use."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from raftsched.cli.common.parameters import (
    parse_duration,
    parse_size,
    parse_switch,
    parse_whole_number,
)

SWITCH = "true|false"


class Setting(NamedTuple):
    metavar: str
    parse: Callable[[str], object]
    help: str


def _count(help: str) -> Setting:
    return Setting("n", parse_whole_number, help)


def _rate(help: str) -> Setting:
    return Setting("rate", str, help)


def _duration(help: str) -> Setting:
    return Setting("duration", parse_duration, help)


def _burst(flag: str) -> Setting:
    return _count(f"With {flag}: how many may be saved up. Default: a second's worth.")


class SettingKind(NamedTuple):
    """Tenants, queues or types. The client has `set_NAME`, `get_NAME` and `NAME_settings`."""

    name: str
    settings: Mapping[str, Setting]  # by the SDK's name, which is also a file's key


_LIMITS = {
    "max_running": _count("The most tasks that run at once, in the whole cluster."),
    "rate": _rate("How fast tasks start, such as 100/s or 5/m."),
    "burst": _burst("--rate"),
    "weight": _count("Its share of the workers that it shares. Default: 1."),
}
TYPE = SettingKind("type", _LIMITS)
QUEUE = SettingKind(
    "queue",
    {
        **_LIMITS,
        "key_max_running": _count("The most tasks with one key that run at once."),
        "key_rate": _rate("How fast tasks with one key start."),
        "key_burst": _burst("--key-rate"),
        "ordered": Setting(SWITCH, parse_switch, "Start each key's tasks one at a time, in order."),
        "on_dead_letter": Setting(
            "hold|continue",
            str,
            "With --ordered: whether a dead letter holds its key. Default: hold.",
        ),
        "max_attempts": _count("The default for its tasks, as are the next seven."),
        "backoff": Setting("fixed|exponential", str, "How the wait to retry changes."),
        "retry_delay": _duration("The first wait to retry."),
        "max_retry_delay": _duration("The longest one."),
        "retry_jitter": Setting("fraction", float, "From 0 to 1."),
        "timeout": _duration("For one attempt; 0 for no limit."),
        "retention": _duration("How long a task is kept after its end."),
        "jitter": _duration("Makes tasks due later by up to this much."),
        "lateness_budget": _duration("How late 99 in 100 may start without an alert. Default: 1s."),
        "failure_budget": Setting("fraction", float, "The share that may fail so. Default: 0.1."),
    },
)
TENANT = SettingKind(
    "tenant",
    {
        **_LIMITS,
        "submit_rate": _rate("A quota on how fast tasks are submitted."),
        "submit_burst": _burst("--submit-rate"),
        "max_pending": _count("A quota on unfinished tasks."),
        "max_stored_bytes": Setting("size", parse_size, "A quota on stored tasks, such as 10GiB."),
        "max_schedules": _count("A quota on schedules."),
        "max_lanes": _count("A quota on combinations of queue, type and priority in use."),
    },
)
# `paused` is not in QUEUE, since it has its own commands and `reset` leaves it alone.
PAUSED = Setting(SWITCH, parse_switch, "")
