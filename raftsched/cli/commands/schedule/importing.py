"""`raftctl schedule import`: turns each line of a crontab into a schedule of `shell` tasks."""

import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from zoneinfo import ZoneInfoNotFoundError

import click

from raftsched import limits
from raftsched.cli.apply import reconciling
from raftsched.cli.apply.reconciling import PlannedChange
from raftsched.cli.commands.schedule.imported_jobs import SOURCE_KIND, Origin, resolve_ownership
from raftsched.cli.common.exits import Exit, Failure
from raftsched.cli.common.invocation import Command, Invocation, pass_invocation
from raftsched.cli.common.output import note, print_json, warn
from raftsched.cli.parsers.crontab import CronJob, Crontab, Remark, read_crontab
from raftsched.cli.parsers.crontab_kind import check_is_system_crontab, check_is_user_crontab
from raftsched.errors import InvalidArgument
from raftsched.ids import check_name
from raftsched.timing.zones import zone_name

if TYPE_CHECKING:
    from raftsched.client.schedules.new_schedule import NewSchedule
    from raftsched.client.schedules.records import Schedule

# The longest --name or --host. Both go into each schedule's source, beside the file's path.
_MAX_NAME = 64


@click.command("import", cls=Command)
@click.argument("file", metavar="CRONTAB", type=click.File("rb"))
@click.option(
    "--system/--no-system",
    default=None,
    help="Whether each line names an account, as in /etc/crontab.",
)
@click.option(
    "--queue",
    default=limits.DEFAULT_QUEUE,
    show_default=True,
    help="Pins the jobs to the workers of this queue.",
)
@click.option(
    "--name",
    metavar="PREFIX",
    help="Begins each name, and stands for the file wherever it lies. Default: the file's name.",
)
@click.option("--host", metavar="NAME", help="The host whose crontab it is. Default: this one.")
@click.option(
    "--tz", "zone", metavar="ZONE", help="For lines under no CRON_TZ. Default: this host's."
)
@click.option(
    "--prune", is_flag=True, help="Delete the jobs that this file has lost, not just pause them."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask before pruning.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@pass_invocation
def import_(
    invocation: Invocation,
    /,
    file: BinaryIO,
    system: bool | None,
    queue: str,
    name: str | None,
    host: str | None,
    zone: str | None,
    prune: bool,
    yes: bool,
    dry_run: bool,
) -> None:
    """Make a schedule of each line of a crontab; - reads stdin. A second import makes no copies.

    An import changes only the jobs that came from the same host, file and queue, and pauses those
    whose lines have gone. The jobs run in workers that were started with --allow-shell.
    """
    path = _path_of(file)
    origin = _origin(path, name, host, queue)
    crontab = _read(file.read(limits.MAX_CRONTAB_BYTES + 1), path, system, zone)
    imported = invocation.client.schedules(source=SOURCE_KIND)
    claimed = resolve_ownership(origin, crontab.jobs, imported, is_named=name is not None)
    jobs = claimed.jobs
    schedules = [_schedule(job_name, job, origin) for job_name, job in jobs.items()]
    comparison = reconciling.compare(invocation.client, schedules, claimed.owned)
    crontab.refused += [
        Remark(jobs[each].line, e.message) for each, e in comparison.refused.items()
    ]
    # Retire jobs only if the file was read whole. A refused line may be an edited job, and an empty
    # file may come from a failed `crontab -l`.
    is_sound = bool(jobs) and not crontab.refused
    changes, leftovers = comparison.changes, comparison.leftovers
    firing = [each for each in leftovers if each.state == "ACTIVE"]
    if not is_sound:
        if firing and any(change.effect in ("created", "resumed") for change in changes):
            _note_refused(crontab)
            raise Failure(
                "Jobs have both come and gone, and a refused line may be one of them, so an old"
                " job could run beside its successor. Mend those lines. Nothing was changed."
            )
    elif prune:
        changes, leftovers = (
            changes + [PlannedChange(each.name, "deleted") for each in leftovers],
            [],
        )
    elif firing and path is None and name is None and len(leftovers) == len(claimed.owned):
        raise Failure(
            "This has no job in common with the crontab that was last read from stdin. If it takes"
            f" that one's place, give --name {origin.prefix}. If it is another, give it its own"
            " --queue or --name. Nothing was changed.",
            Exit.BAD_INPUT,
        )
    else:
        changes = [PlannedChange(each.name, "paused") for each in firing] + changes
    reconciling.apply_changes(invocation, schedules, changes, dry_run, yes)
    _explain(crontab, queue, is_host_zone=zone is None)
    if leftovers and is_sound:
        note("The jobs that are no longer in the crontab are paused; --prune deletes them.")
    elif leftovers:
        _warn_of_leftovers(firing)
    for warning in claimed.warnings:
        warn(warning)
    if invocation.json:
        print_json(
            {
                "changes": changes,
                "refused": [remark._asdict() for remark in sorted(crontab.refused)],
                "warnings": [remark._asdict() for remark in crontab.warnings],
                "leftovers": [each.name for each in leftovers],
                "tz": _assumed_zone(crontab),
            }
        )
    if crontab.refused or (leftovers and not is_sound):
        raise click.exceptions.Exit(Exit.REFUSED)


def _path_of(file: BinaryIO) -> Path | None:
    name = getattr(file, "name", "<stdin>")
    # Links are not followed, so that `current/crontab` stays one file from release to release.
    return None if name == "<stdin>" else Path(os.path.abspath(name))  # noqa: PTH100


def _origin(path: Path | None, name: str | None, host: str | None, queue: str) -> Origin:
    if name is None:
        name = re.sub(r"\W+", "-", path.stem if path else "", flags=re.ASCII)
        name = name.strip("-")[:_MAX_NAME] or "crontab"
    if host is None:
        host = socket.gethostname()[:_MAX_NAME]
    check_name(queue, "--queue")
    for flag, value in (("--name", name), ("--host", host)):
        check_name(value, flag)
        if len(value) > _MAX_NAME:
            raise click.BadParameter(f"it must be at most {_MAX_NAME} long", param_hint=flag)
    return Origin.new(name, queue, host, str(path or "-"))


def _read(content: bytes, path: Path | None, system: bool | None, zone: str | None) -> Crontab:
    as_users = read_crontab(content)
    if system:
        check_is_system_crontab(as_users.jobs)
    elif system is None:
        check_is_user_crontab(as_users.jobs, path)
    if zone is None:
        zone = _host_zone() if _assumed_zone(as_users) else "UTC"
    return read_crontab(content, system=bool(system), zone=zone)


def _host_zone() -> str:
    """This host's time zone, which is the one that cron would use."""
    import tzlocal

    try:
        return zone_name(tzlocal.get_localzone_name() or "")
    except (ZoneInfoNotFoundError, InvalidArgument):
        raise InvalidArgument(
            "this host does not name its time zone; give the one that cron used with --tz"
        ) from None


def _schedule(name: str, job: CronJob, origin: Origin) -> "NewSchedule":
    from raftsched.client.schedules.new_schedule import NewSchedule

    return NewSchedule(
        name,
        "shell",
        job.payload,
        cron=job.rule,
        dialect="unix",
        tz=job.calendar.zone,
        jitter=0,
        overlap="allow",
        source=origin.source,
        queue=origin.queue,
        at_most_once=True,
        timeout=0,
    )


def _assumed_zone(crontab: Crontab) -> str | None:
    return next((job.calendar.zone for job in crontab.jobs if job.zone_is_assumed), None)


def _note_refused(crontab: Crontab) -> None:
    for line, message in sorted(crontab.refused):
        note(f"Line {line} was not imported: {message}")


def _explain(crontab: Crontab, queue: str, is_host_zone: bool) -> None:
    _note_refused(crontab)
    for line, message in crontab.warnings:
        warn(f"line {line}: {message}")
    if not crontab.jobs:
        warn("the crontab has no jobs")
        return
    note("As under cron, each job runs at most once, with no jitter, no timeout, overlap allowed.")
    note("Unlike under cron, a job that was missed while the cluster was down runs once, late.")
    if zone := _assumed_zone(crontab):
        whose = ", the zone of this host; --tz gives another" if is_host_zone else ""
        note(f"Lines under no CRON_TZ are in {zone}{whose}.")
    note(f"The jobs run on any host with: raftctl worker run --allow-shell --queue {queue}")
    if users := sorted({job.user for job in crontab.jobs if job.user}):
        warn(
            f"the jobs name the accounts {', '.join(users)}. A worker that runs as another account"
            " refuses such a job, so give each account its own crontab, --queue and worker"
        )
    else:
        note("They run as the account of that worker.")


def _warn_of_leftovers(firing: list["Schedule"]) -> None:
    for schedule in firing:
        rule = schedule.definition.options.get("cron") or "a fixed rate"
        warn(f"{schedule.name} ({rule}) is no longer in the crontab, but still fires")
    warn("nothing was pruned or paused, because the crontab has no jobs or has refused lines")
