"""The commands and printers that `raftctl queue`, `type` and `tenant` have in common."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from raftsched.cli.common.invocation import Invocation, pass_invocation
from raftsched.cli.common.output import (
    in_seconds,
    print_fields,
    print_json,
    print_json_array,
    print_table,
)
from raftsched.cli.common.parameters import Parsed
from raftsched.cli.common.setting_kinds import QUEUE, SWITCH, Setting, SettingKind

_CLEARED = object()  # Stands for the value `none`, since click uses None for a missing flag.
_DURATIONS = {name for name, setting in QUEUE.settings.items() if setting.metavar == "duration"}


def add_set_and_reset(group: click.Group, kind: SettingKind) -> None:
    @pass_invocation
    def set_(invocation: Invocation, /, name: str, **flags: Any) -> None:
        given = {k: None if v is _CLEARED else v for k, v in flags.items() if v is not None}
        if not given:
            raise click.UsageError("Name at least one setting.")
        print_settings(invocation, update(invocation, kind)(name, **given))

    @pass_invocation
    def reset(invocation: Invocation, /, name: str) -> None:
        print_settings(invocation, update(invocation, kind)(name, **cleared(kind)))

    flags = [_flag(name.replace("_", "-"), setting) for name, setting in kind.settings.items()]
    group.command(
        "set",
        params=[click.Argument(["name"]), *flags],
        help=f"Change a {kind.name}'s settings while it runs.\n\nThose that are not named stay as"
        " they are, and the value `none` clears one.",
    )(set_)
    group.command(
        "reset",
        params=[click.Argument(["name"])],
        help=f"Clear all that `set` can set for a {kind.name}. Its tasks stay.",
    )(reset)


def _flag(name: str, setting: Setting) -> click.Parameter:
    if setting.metavar == SWITCH:
        return click.Option([f"--{name}/--no-{name}"], default=None, help=setting.help)
    parsed = Parsed(setting.metavar, partial(_unless_none, setting.parse))
    return click.Option([f"--{name}"], type=parsed, help=setting.help)


def update(invocation: Invocation, kind: SettingKind) -> Callable[..., Any]:
    """The client's method that changes this kind of settings, such as `set_queue`."""
    method: Callable[..., Any] = getattr(invocation.client, f"set_{kind.name}")
    return method


def cleared(kind: SettingKind) -> dict[str, Any]:
    return dict.fromkeys([*kind.settings, "source"])


def print_settings(invocation: Invocation, settings: Any, **more: Any) -> None:
    """Prints settings. Each of `more` is a further dataclass to print under its keyword."""
    if invocation.json:
        print_json(_json(settings) | more)
        return
    facts = {name: value for name, value in asdict(settings).items() if value is not None}
    for prefix, extra in more.items():
        facts |= {f"{prefix}.{k}": v for k, v in asdict(extra).items() if k != "name"}
    print_fields(facts)


def print_list(invocation: Invocation, kind: SettingKind, listed: Iterable[Any]) -> None:
    if invocation.json:
        print_json_array(map(_json, listed))
    else:
        headings = ["name", *kind.settings]
        print_table(headings, ([getattr(each, name) for name in headings] for each in listed))


def _json(settings: Any) -> dict[str, Any]:
    return in_seconds(asdict(settings), _DURATIONS)


def _unless_none(parse: Callable[[str], object], text: str) -> object:
    return _CLEARED if text.strip().lower() == "none" else parse(text)
