"""Reads a user or system crontab as Debian's cron does, with CRON_TZ added. It does no I/O."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing.calendar import Calendar, Dialect
from raftsched.timing.zones import zone_name

_VARIABLE = re.compile(r"""(?:(["'])([^="']+)\1|([A-Za-z_][^\s=]*))\s*=(.*)""")
ACCOUNT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*\$?")
_COMMAND = re.compile(r"((?:\\.?|[^\\%])*)%?(.*)")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PROGRAM = re.compile(r"(?:\w+=\S*\s+)*(?:\S*/)?(\w[\w.-]*)", re.ASCII)
_WITHOUT_EFFECT = {
    "MAILTO": "MAILTO sends nothing: a job's output is kept with its task",
    "RANDOM_DELAY": "RANDOM_DELAY delays nothing: give the schedule a jitter",
    "TZ": "TZ reaches the commands but does not move their times: CRON_TZ does",
}


@dataclass(frozen=True)
class CronJob:
    line: int
    # Derived from the times, CRON_TZ, account, command and input. Moving the line or changing other
    # variables keeps the name.
    name: str
    rule: str
    calendar: Calendar
    # True if no CRON_TZ applies, so that the calendar has the reader's default zone.
    zone_is_assumed: bool
    user: str | None
    command: str
    stdin: str
    environment: Mapping[str, str]

    @property
    def shell(self) -> str:
        return self.environment.get("SHELL") or "/bin/sh"

    @property
    def payload(self) -> dict[str, object]:
        """The payload with which the `shell` handler runs the job as cron would."""
        payload: dict[str, object] = {
            "command": self.command,
            "env": {**self.environment, "SHELL": self.shell},
            "stdin": self.stdin,
            "cwd": self.environment.get("HOME") or "~",
            "shell": self.shell,
            "user": self.user,
        }
        return {name: value for name, value in payload.items() if value}


class Remark(NamedTuple):
    line: int
    message: str


@dataclass
class Crontab:
    jobs: list[CronJob] = field(default_factory=list)
    refused: list[Remark] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)


def read_crontab(content: bytes, *, system: bool = False, zone: str = "UTC") -> Crontab:
    """Parses a crontab. A bad line is listed in `refused`, and the others are still read.

    With `system`, each line names an account before its command. `zone` applies until a CRON_TZ.
    """
    if len(content) > limits.MAX_CRONTAB_BYTES:
        raise InvalidArgument(f"a crontab must be at most {limits.MAX_CRONTAB_BYTES} bytes")
    if b"\0" in content:
        raise InvalidArgument("a crontab must be UTF-8 text; this is UTF-16 or binary")
    lines = content.splitlines()
    if len(lines) > limits.MAX_CRONTAB_LINES:
        raise InvalidArgument(f"a crontab must have at most {limits.MAX_CRONTAB_LINES} lines")
    reader = _Reader(system, zone_name(zone))
    for number, line in enumerate(lines, 1):
        reader.read(number, line.decode("utf-8-sig", "surrogateescape").strip())
    return reader.crontab


def shown(word: str) -> str:
    """A word of the file for a message: short, and with escapes for what cannot be printed."""
    return reprlib.repr(word)[1:-1]


class _Reader:
    def __init__(self, system: bool, default_zone: str) -> None:
        self.crontab = Crontab()
        self._system = system
        self._default_zone = default_zone
        self._environment: dict[str, str] = {}
        # Variables whose line was refused. Later jobs are refused too, or they would run without
        # them.
        self._unreadable: dict[str, int] = {}
        self._seen: Counter[str] = Counter()

    def read(self, number: int, line: str) -> None:
        if not line or line.startswith("#"):
            return
        try:
            if variable := _VARIABLE.fullmatch(line):
                self._set(number, variable[2] or variable[3], variable[4].strip())
            else:
                self.crontab.jobs.append(self._job(number, line))
        except InvalidArgument as error:
            self.crontab.refused.append(Remark(number, error.message))

    def _set(self, number: int, name: str, value: str) -> None:
        self._unreadable[name] = number
        _check_text(name + value)
        if value.startswith(("'", '"')):
            if len(value) < 2 or value[-1] != value[0]:
                raise InvalidArgument(
                    "a quoted value must end with its quote, and no comment can follow it"
                )
            value = value[1:-1]
        if name == "CRON_TZ" and value:
            value = zone_name(value)
        del self._unreadable[name]
        # Jobs share the mapping, so it is never changed in place.
        self._environment = self._environment | {name: value}
        if value and name in _WITHOUT_EFFECT:
            self._warn(number, _WITHOUT_EFFECT[name])
        elif re.search(r"\$[A-Za-z_{(]", value):
            self._warn(number, f"as under cron, the $ in {shown(name)} is text and is not expanded")

    def _job(self, number: int, line: str) -> CronJob:
        _check_text(line)
        # Some crons take a leading dash to mean that the job is not logged.
        rule, user, rest = self._columns(line.removeprefix("-"))
        stated_zone = self._environment.get("CRON_TZ")
        # The importer names the schedule later. Any name will do to check an H.
        calendar = Calendar.of(
            cron=rule, dialect=Dialect.UNIX, zone=stated_zone or self._default_zone, name=""
        )
        command, stdin = _split_input(rest)
        if user and command.startswith(("-", "|", "&", ";")):
            raise InvalidArgument(f"a system crontab must name an account before {shown(user)}")
        if not command:
            raise InvalidArgument("the line has no command")
        if command.split()[0] in ("*", "?"):
            raise InvalidArgument("the line has more than five time fields")
        if re.search(r"(?<!\\)\\$", rest):
            raise InvalidArgument("the line ends with \\, but cron does not join lines")
        for name, line_number in self._unreadable.items():
            raise InvalidArgument(
                f"it depends on {shown(name)}, which line {line_number} fails to set"
            )
        if stdin and re.search(r"""\+["']?$""", command):
            self._warn(number, "as under cron, the command ends at the first %; write \\% for a %")
        name = self._name(command, [rule.lower(), stated_zone or "", user or "", command, stdin])
        return CronJob(
            number, name, rule, calendar, not stated_zone, user, command, stdin, self._environment
        )

    def _columns(self, line: str) -> tuple[str, str | None, str]:
        """Splits a line into its rule, its account and the rest."""
        width = 2 if line.lower().startswith("@every") else 1 if line.startswith("@") else 5
        words = line.split(maxsplit=width + self._system)
        if len(words) <= width + self._system:
            account = ", an account" if self._system else ""
            raise InvalidArgument(
                f"a line must be NAME=value, or five time fields or a macro{account} and a command"
            )
        if self._system and not ACCOUNT.fullmatch(words[width]):
            raise InvalidArgument(
                "a system crontab must name an account before the command;"
                f" got {reprlib.repr(words[width])}"
            )
        return " ".join(words[:width]), words[width] if self._system else None, words[-1]

    def _name(self, command: str, identity: list[str]) -> str:
        program = _PROGRAM.match(command[:200])
        digest = sha256("\0".join(identity).encode()).hexdigest()[:10]
        name = f"{program[1][:32] if program else 'job'}-{digest}"
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name}-{self._seen[name]}"

    def _warn(self, number: int, message: str) -> None:
        self.crontab.warnings.append(Remark(number, message))


def _split_input(text: str) -> tuple[str, str]:
    """The first bare % ends the command, and each later one ends a line of its input."""
    parts = _COMMAND.match(text)
    assert parts is not None
    command = re.sub(r"\\([\\%])", r"\1", parts[1])
    # A space that ends a command means nothing, unless it is escaped.
    if not command.rstrip().endswith("\\"):
        command = command.rstrip()
    stdin = re.sub(r"(?<!\\)%", "\n", parts[2]).replace("\\%", "%")
    return command, stdin if not stdin or stdin.endswith("\n") else stdin + "\n"


def _check_text(text: str) -> None:
    if _NOT_TEXT.search(text):
        raise InvalidArgument("the line is not UTF-8 text")
