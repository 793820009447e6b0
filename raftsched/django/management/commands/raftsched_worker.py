"""`manage.py raftsched_worker`: `raftctl worker run` on the project's tasks, beside a relay."""

import os
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError

from raftsched.cli.commands.worker import run
from raftsched.cli.common.invocation import Invocation
from raftsched.client.clients import Client
from raftsched.django.discovery import load_app, queues_of
from raftsched.django.transactions import outbox_aliases, relay_for
from raftsched.errors import RaftschedError

# This worker runs only declared tasks, and prints no tables.
_LEFT_OUT = ("allow_shell", "pass_env", "http_hosts", "http_secret_file", "output", "call_timeout")
_OPTIONS = [p for p in run.params if isinstance(p, click.Option) and p.name not in _LEFT_OUT]
# Stopping waits for the relay's current call, which must not outlast a deploy's grace period.
_RELAY_TIMEOUT_S = 5


class Command(BaseCommand):  # type: ignore[misc]
    help = (
        "Runs the project's tasks and relays the outbox. SIGTERM or Ctrl-C gives the running tasks"
        " --drain-timeout to finish, and hands back the rest."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        for option in _OPTIONS:
            action = "store_true" if option.is_flag else "append" if option.multiple else "store"
            parser.add_argument(*option.opts, dest=option.name, action=action, help=option.help)
        parser.add_argument(
            "--no-relay", action="store_true", help="Leave the outbox to other processes."
        )

    def handle(self, **options: Any) -> None:
        app = load_app()
        if not app.handlers:
            raise CommandError(
                "No task is declared in an installed app's tasks.py, or in RAFTSCHED['IMPORTS']."
            )
        options["queues"] = options["queues"] or queues_of(app)
        arguments = ["raftsched.django.worker:app", *_flags_of(options)]
        try:
            with run.make_context("raftsched_worker", arguments) as context, ExitStack() as stack:
                # The relay's client gets its settings by the same rules as the worker's.
                invocation = Invocation(context)
                chosen = invocation.chosen_settings
                os.environ.update({f"RAFTSCHED_{k.upper()}": v for k, v in chosen.items()})
                flags = {k: v for k, v in chosen.items() if k in invocation.flags}
                settings: dict[str, Any] = app.settings.arguments | flags
                client = stack.enter_context(Client(**settings, timeout=_RELAY_TIMEOUT_S))
                for alias in () if options["no_relay"] else outbox_aliases():
                    stack.enter_context(relay_for(alias, client))
                run.invoke(context)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except RaftschedError as error:
            raise CommandError(error.message) from None


def _flags_of(options: dict[str, Any]) -> list[str]:
    flags = []
    for option in _OPTIONS:
        flag, value = option.opts[0], options[str(option.name)]
        if option.is_flag:
            flags += [flag] if value else []
        elif value is not None:
            flags += [f"{flag}={each}" for each in (value if option.multiple else [value])]
    return flags
