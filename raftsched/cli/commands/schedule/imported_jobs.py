"""Decides which stored schedules belong to the crontab being imported, and names the new ones.

A second import must update its own jobs and leave other crontabs' alone. So each schedule records
its `Origin` in its source, and its name ends with a hash of its line.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING
from urllib.parse import quote

from raftsched import limits
from raftsched.cli.apply.reconciling import NO_LONGER_IN_FILE
from raftsched.cli.common.exits import Exit, Failure
from raftsched.cli.parsers.crontab import CronJob

if TYPE_CHECKING:
    from raftsched.client.schedules.records import Schedule

SOURCE_KIND = "crontab:"

# The end of a job's name: the hash of its line and, for a repeated line, a number.
_LINE_HASH = re.compile(r"(?<=-)[0-9a-f]{10}(?:-[0-9]{1,5})?$")


@dataclass(frozen=True)
class Origin:
    """The crontab that jobs came from. Host and file are empty if release 0.1.0 imported them."""

    prefix: str
    queue: str
    host: str = ""
    file: str = ""

    @classmethod
    def new(cls, prefix: str, queue: str, host: str, file: str) -> "Origin":
        """Quotes and shortens the file's path, so that it fits in a schedule's source."""
        path = quote(file, errors="surrogateescape")
        room = limits.MAX_ID_BYTES - len(f"{SOURCE_KIND}{prefix} {host} ")
        if len(path) > room:
            path = f"{_digest(path)}...{path[len('12345678...') - room :]}"
        return cls(prefix, queue, host, path)

    @classmethod
    def of(cls, schedule: "Schedule") -> "Origin":
        options = schedule.definition.options
        prefix, *rest = (options.get("source") or "").removeprefix(SOURCE_KIND).split(" ", 2)
        return cls(prefix, options.get("queue") or limits.DEFAULT_QUEUE, *rest)

    @property
    def source(self) -> str:
        return f"{SOURCE_KIND}{self.prefix} {self.host} {self.file}"

    @property
    def name_start(self) -> str:
        """The prefix of new schedules' names.

        It depends only on the origin and not on which names are taken, since hosts may import at
        the same moment.
        """
        return f"{self.prefix}-{_digest(f'{self.source} {self.queue}')}-"

    def __str__(self) -> str:
        place = f"{self.host}:{self.file}" if self.host else f"a file called {self.prefix}"
        return f"{place} into queue {self.queue}"


@dataclass
class Ownership:
    # By the name of its schedule. A job that is stored already keeps the name that it has.
    jobs: dict[str, CronJob]
    owned: list["Schedule"]
    warnings: list[str] = field(default_factory=list)


def resolve_ownership(
    origin: Origin, jobs: Sequence[CronJob], imported: Iterable["Schedule"], *, is_named: bool
) -> Ownership:
    """Matches the crontab's jobs with stored schedules, and refuses if that is ambiguous.

    `imported` has the tenant's jobs from all crontabs. `is_named` says that --name was given.
    """
    by_origin: defaultdict[Origin, list[Schedule]] = defaultdict(list)
    for schedule in imported:
        by_origin[Origin.of(schedule)].append(schedule)
    lines = {_line_of(job.name) for job in jobs}
    owned, warnings = by_origin.pop(origin, []), []
    new_lines = lines - {_line_of(schedule.name) for schedule in owned}
    new = [job for job in jobs if _line_of(job.name) in new_lines]
    has_taken_over = any(not schedule.name.startswith(origin.name_start) for schedule in owned)
    for other, schedules in by_origin.items():
        theirs = {_line_of(schedule.name) for schedule in schedules}
        listed = {_line_of(s.name) for s in schedules if s.pause_reason != NO_LONGER_IN_FILE}
        is_alike = (other.prefix, other.queue) == (origin.prefix, origin.queue)
        may_be_here = other.host in ("", origin.host)
        if other.host:  # A moved file is recognised by having exactly the same jobs.
            is_this_file = listed == lines and bool(new_lines)
        else:  # No file was recorded, so one job in common is enough, now or at an earlier import.
            is_this_file = bool(theirs & lines) or has_taken_over
        if is_alike and may_be_here and (is_named or is_this_file):
            owned += schedules
        elif is_alike and (theirs & new_lines or (may_be_here and _has_edited(schedules, new))):
            raise _ambiguous(other, origin)
        elif may_be_here or other.queue == origin.queue:
            warnings += [
                f"{schedule.name} is the same job, imported from {other}; both fire"
                for schedule in schedules
                if _line_of(schedule.name) in lines
            ]
            if is_alike and may_be_here and not (owned and other.host):
                warnings.append(
                    f"the jobs that were imported from {other} still fire. If this file takes"
                    f" the place of that one, give --name {origin.prefix} --prune"
                )
    names = {_line_of(schedule.name): schedule.name for schedule in reversed(owned)}
    named = {names.get(_line_of(job.name)) or origin.name_start + job.name: job for job in jobs}
    return Ownership(named, owned, warnings)


def _has_edited(schedules: Iterable["Schedule"], jobs: Iterable[CronJob]) -> bool:
    """Whether a job has the same command as an active schedule, as when its times were edited."""
    commands = {job.command for job in jobs}
    payloads = (each.payload for each in schedules if each.state == "ACTIVE")
    return any(isinstance(each, dict) and each.get("command") in commands for each in payloads)


def _ambiguous(other: Origin, origin: Origin) -> Failure:
    host = f" --host {other.host}" if other.host not in ("", origin.host) else ""
    return Failure(
        f"Some of these jobs were imported from {other}, and would now run twice there. If this is"
        f" the same crontab, give --name {other.prefix}{host}. If it is another, give it its own"
        " --queue or --name. Nothing was changed.",
        Exit.BAD_INPUT,
    )


def _line_of(name: str) -> str:
    return found[0] if (found := _LINE_HASH.search(name)) else name


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]
