"""The options that every command takes, before or after its name, and what they resolve to.

@click.group(cls=Group)
def noun() -> None: ...

@noun.command()
@pass_invocation
def verb(invocation: Invocation) -> None: ...
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import click

from raftsched.cli.common.config import read_config
from raftsched.cli.common.parameters import DURATION
from raftsched.client.settings import DEFAULT_ENDPOINT, Settings

if TYPE_CHECKING:
    from raftsched.client.clients import Client

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_CALL_TIMEOUT = timedelta(seconds=10)

_FLAGS = "raftsched.flags"


class Invocation:
    """One run of a command: its shared flags, the settings that they resolve to, and a client."""

    def __init__(self, context: click.Context) -> None:
        self._context = context
        self.flags: dict[str, Any] = context.meta.get(_FLAGS, {})

    @property
    def json(self) -> bool:
        return self.flags.get("output") == "json"

    @cached_property
    def chosen_settings(self) -> dict[str, str]:
        """The settings that were given: each by its flag, else its variable, else the file."""
        chosen = read_config(self.flags.get("config"))
        for name in ("endpoints", "tenant", "token", "tls_ca", "operator_cert"):
            if name in self.flags:
                chosen[name] = self.flags[name]
            elif variable := os.environ.get(f"RAFTSCHED_{name.upper()}"):
                chosen[name] = variable
        return chosen

    @cached_property
    def settings(self) -> Settings:
        return Settings.resolve(**self.chosen_settings)

    @cached_property
    def client(self) -> "Client":
        """A client of the cluster, which is closed when the command ends."""
        from raftsched.client.clients import Client

        timeout = self.flags.get("call_timeout", DEFAULT_CALL_TIMEOUT)
        client = Client(**self.chosen_settings, timeout=timeout)  # type: ignore[arg-type]
        return self._context.with_resource(client)


def pass_invocation(command: Callable[Concatenate[Invocation, P], T]) -> Callable[P, T]:
    @wraps(command)
    def with_invocation(*args: P.args, **kwargs: P.kwargs) -> T:
        return command(Invocation(click.get_current_context()), *args, **kwargs)

    return with_invocation


class Command(click.Command):
    """A command that also takes the shared options, unless it has its own of the same name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        taken = {flag for parameter in self.params for flag in parameter.opts}
        self.params += [option for option in _shared_options() if taken.isdisjoint(option.opts)]


class Group(Command, click.Group):
    command_class = Command


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None:
        context.meta.setdefault(_FLAGS, {})[option.name] = value


def _shared_options() -> list[click.Option]:
    def shared(*names: str, **traits: Any) -> click.Option:
        return click.Option(names, expose_value=False, callback=_remember, **traits)

    return [
        shared(
            "--endpoints", metavar="HOST:PORT,...", help=f"The nodes. Default: {DEFAULT_ENDPOINT}."
        ),
        shared("--tenant", metavar="NAME", help="The tenant. Default: default."),
        shared("--token", metavar="TOKEN", help="The bearer token."),
        shared("--tls-ca", metavar="FILE", help="The cluster's ca.crt. It turns TLS on."),
        shared("--operator-cert", metavar="DIR", help="In place of --tls-ca and a token."),
        shared(
            "--config",
            type=click.Path(dir_okay=False, path_type=Path),
            help="A YAML file with any of the settings above.",
        ),
        shared("--call-timeout", type=DURATION, help="How long a call keeps trying. Default: 10s."),
        shared("-o", "--output", type=click.Choice(["table", "json"]), help="Default: table."),
    ]
