"""How a command ends: the exit codes, error messages, and asking before a destructive change."""

import sys
from enum import IntEnum
from typing import Self

import click

from raftsched.cli.common.output import note, printable
from raftsched.errors import InvalidArgument, OutcomeUnknown, RaftschedError, Unavailable


class Exit(IntEnum):
    DONE = 0
    REFUSED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3
    OUTCOME_UNKNOWN = 4

    @classmethod
    def of(cls, error: RaftschedError) -> "Exit":
        if isinstance(error, OutcomeUnknown):
            return cls.OUTCOME_UNKNOWN
        if isinstance(error, Unavailable):
            return cls.UNREACHABLE
        return cls.BAD_INPUT if isinstance(error, InvalidArgument) else cls.REFUSED


class Failure(click.ClickException):
    """Ends a command with a message on stderr and an exit code."""

    def __init__(self, message: str, code: Exit = Exit.REFUSED) -> None:
        super().__init__(printable(message))
        self.exit_code = code  # type: ignore[misc]

    @classmethod
    def of(cls, error: RaftschedError) -> Self:
        sentences = [error.message.removesuffix(".")]
        if isinstance(error, OutcomeUnknown):
            sentences.append("The change may or may not have been made")
            sentences += getattr(error, "__notes__", [])
        elif error.reason == "UNREACHABLE":
            sentences.append("Is a node running there? Name others with --endpoints")
            sentences.append("One with TLS takes --tls-ca")
        elif error.reason == "NO_TOKEN":
            sentences.append("Set RAFTSCHED_TOKEN, or give --token or --operator-cert")
        return cls(". ".join(sentences), Exit.of(error))


def require_consent(question: str, declined: str = "Nothing was deleted.") -> None:
    """Ask before deleting, and end the command unless the answer is yes."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
        note("")
    if not agreed:
        note(declined + ("" if sys.stdin.isatty() else " Pass --yes to go ahead."))
        raise click.exceptions.Exit(Exit.REFUSED)
