"""Tells a system crontab, whose lines name an account, from a user's, whose lines do not.

Nothing in the syntax says which it is: `0 3 * * * postgres vacuumdb` is valid as both. Read as the
wrong kind, its jobs run the wrong program. So the first word of each job is looked up on this host,
and a file that may be of the other kind is refused.
"""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from raftsched.cli.parsers.crontab import ACCOUNT, CronJob, shown
from raftsched.errors import InvalidArgument

# The file may come from another host, so these count whether or not this one has them.
# fmt: off
_USUAL_ACCOUNTS = frozenset({
    "root", "nobody", "daemon", "www-data", "apache", "postgres", "mysql", "redis", "oracle",
    "deploy", "ubuntu", "ec2-user",
})
_USUAL_PROGRAMS = frozenset({
    "cd", "test", "command", "exec", "export", "source", "umask", "ulimit", "if", "for", "while",
    "sh", "bash", "env", "nice", "ionice", "flock", "timeout", "nohup", "chronic", "sudo",
    "run-parts", "php", "perl", "python", "python2", "python3", "ruby", "node", "java", "curl",
    "wget", "docker", "rsync", "find", "psql", "pg_dump", "pg_dumpall", "vacuumdb", "mysqldump",
})
# fmt: on
# The account that Node.js images run as has the name of its program.
_ALSO_ACCOUNTS = frozenset({"node"})


class _Start(NamedTuple):
    """How a job begins, when its line is read as if it named no account."""

    job: CronJob
    word: str
    following: str

    @classmethod
    def of(cls, job: CronJob) -> "_Start":
        word, following, *_ = *job.command.split(maxsplit=2), ""
        return cls(job, word, following)

    @property
    def can_be_account(self) -> bool:
        if self.following.startswith((">", "<", "2>")):
            return self.word in _USUAL_ACCOUNTS  # A lone `> file` is a command, which empties it.
        is_command_next = self.following and not self.following.startswith(("-", "|", "&", ";"))
        return bool(ACCOUNT.fullmatch(self.word) and is_command_next)

    @property
    def is_account(self) -> bool:
        return self.can_be_account and _is_account(self.word)

    @property
    def is_program(self) -> bool:
        return self._can_run(self.word)

    @property
    def is_program_next(self) -> bool:
        is_shell_syntax = self.following.startswith(("/", "./", "~/", "$", "[", "(", "{"))
        return is_shell_syntax or "=" in self.following or self._can_run(self.following)

    def _can_run(self, word: str) -> bool:
        path = self.job.environment.get("PATH")
        return word in _USUAL_PROGRAMS or shutil.which(word, path=path) is not None


def check_is_user_crontab(jobs: Sequence[CronJob], path: Path | None) -> None:
    """Refuses a file that may be a system crontab. `jobs` were read as a user's crontab."""
    starts = [_Start.of(job) for job in jobs]
    is_system_file = path is not None and (
        path == Path("/etc/crontab") or path.parent.name == "cron.d"
    )
    # A word that this host does not know suggests an account only if every line could name one.
    all_can = all(start.can_be_account for start in starts)
    for start in starts:
        looks_like_one = all_can and start.is_program_next and not start.is_program
        if start.is_account or looks_like_one or (is_system_file and start.can_be_account):
            raise InvalidArgument(
                f"line {start.job.line}: {shown(start.word)} may be an account, as in a system"
                " crontab. If it is, give --system; if it is the command, give --no-system"
            )


def check_is_system_crontab(jobs: Sequence[CronJob]) -> None:
    """Refuses a file that seems to be a user's crontab. `jobs` were read as one."""
    starts = [_Start.of(job) for job in jobs]
    names_accounts = any(start.is_account for start in starts)
    for start in starts:
        if start.is_account or start.word in _ALSO_ACCOUNTS:
            continue
        if not start.can_be_account:
            # If other lines name accounts, this is just one bad line, which the parser refuses.
            is_command = not names_accounts
        else:
            is_command = start.word in _USUAL_PROGRAMS or (
                start.is_program and not start.is_program_next
            )
        if is_command:
            raise InvalidArgument(
                f"line {start.job.line}: {shown(start.word)} is a command, where a system crontab"
                " names an account. For a user's crontab, leave out --system"
            )


def _is_account(name: str) -> bool:
    if name in _USUAL_ACCOUNTS or sys.platform == "win32":
        return name in _USUAL_ACCOUNTS
    import pwd

    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True
