"""The exit codes, which are the same for every command."""

from enum import IntEnum
from typing import Self

import click

from raftsched.cli.output import printable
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
        return cls(". ".join(sentences), Exit.of(error))
