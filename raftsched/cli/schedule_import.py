"""`raftctl schedule import`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from raftsched import limits
from raftsched.cli import reconciling
from raftsched.cli.crontab import Crontab, Job, Remark, read_crontab
from raftsched.cli.exits import Exit
from raftsched.cli.invocation import Command, Invocation, pass_invocation
from raftsched.cli.output import note, print_json, warn
from raftsched.cli.reconciling import Change
from raftsched.ids import check_name

if TYPE_CHECKING:
    from raftsched.client.clients import Client
    from raftsched.client.new_schedule import NewSchedule
    from raftsched.client.schedule import Schedule

_SOURCE = "crontab:"
_MAX_PREFIX = 64


@click.command("import", cls=Command)
@click.argument("file", metavar="CRONTAB", type=click.File("rb"))
@click.option("--system", is_flag=True, help="Each line names an account, as in /etc/crontab.")
@click.option("--queue", help="Pins the jobs to the workers of this queue. Default: default.")
@click.option("--name", "prefix", metavar="PREFIX", help="Begins each name. Default: the file's.")
@click.option("--tz", "zone", metavar="ZONE", help="For lines under no CRON_TZ. Default: UTC.")
@click.option("--prune", is_flag=True, help="Delete jobs of this prefix that the file lacks.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before pruning.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@pass_invocation
def import_(
    invocation: Invocation,
    /,
    file: BinaryIO,
    system: bool,
    queue: str | None,
    prefix: str | None,
    zone: str | None,
    prune: bool,
    yes: bool,
    dry_run: bool,
) -> None:
    """Make a schedule of each line of a crontab; - reads stdin. A second import makes no copies.

    The jobs run in workers that were started with --allow-shell.
    """
    prefix, queue = (
        prefix or _prefix_for(getattr(file, "name", "<stdin>")),
        queue or limits.DEFAULT_QUEUE,
    )
    check_name(prefix, "--name")
    check_name(queue, "--queue")
    if len(prefix) > _MAX_PREFIX:
        raise click.BadParameter(f"it must be at most {_MAX_PREFIX} long", param_hint="--name")
    crontab = read_crontab(
        file.read(limits.MAX_CRONTAB_BYTES + 1), system=system, zone=zone or "UTC"
    )
    jobs = {f"{prefix}-{job.name}": job for job in crontab.jobs}
    schedules = [_schedule(name, job, queue, _SOURCE + prefix) for name, job in jobs.items()]
    comparison = reconciling.compare(invocation.client, schedules, _SOURCE + prefix)
    crontab.refused += [
        Remark(jobs[name].line, e.message) for name, e in comparison.refused.items()
    ]
    # A refused line may be the edited form of a job, and an empty file a failed `crontab -l`.
    can_prune = bool(jobs) and not crontab.refused
    changes, leftovers = comparison.changes, comparison.leftovers
    if prune and can_prune:
        changes, leftovers = changes + [Change(each.name, "deleted") for each in leftovers], []
    reconciling.finish(invocation, schedules, changes, dry_run, yes)
    _explain(crontab, queue)
    _warn_of_leftovers(leftovers, is_refused=prune)
    _warn_of_copies(invocation.client, crontab, prefix)
    if invocation.json:
        print_json(
            {
                "changes": changes,
                "refused": [remark._asdict() for remark in sorted(crontab.refused)],
                "warnings": [remark._asdict() for remark in crontab.warnings],
                "leftovers": [each.name for each in leftovers],
            }
        )
    if crontab.refused or (prune and leftovers):
        raise click.exceptions.Exit(Exit.REFUSED)


def _prefix_for(file_name: str) -> str:
    name = "" if file_name == "<stdin>" else Path(file_name).stem
    return re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:_MAX_PREFIX] or "crontab"


def _schedule(name: str, job: Job, queue: str, source: str) -> "NewSchedule":
    from raftsched.client.new_schedule import NewSchedule

    return NewSchedule(
        name,
        "shell",
        job.payload,
        cron=job.rule,
        dialect="unix",
        tz=job.calendar.zone,
        jitter=0,
        overlap="allow",
        source=source,
        queue=queue,
        at_most_once=True,
        timeout=0,
    )


def _explain(crontab: Crontab, queue: str) -> None:
    for line, message in sorted(crontab.refused):
        note(f"Line {line} was not imported: {message}")
    for line, message in crontab.warnings:
        warn(f"line {line}: {message}")
    if not crontab.jobs:
        warn("the crontab has no jobs")
        return
    note("As under cron, each job runs at most once, with no jitter, no timeout, overlap allowed.")
    note("Unlike under cron, a job that was missed while the cluster was down runs once, late.")
    if assumed := next((job for job in crontab.jobs if job.zone_is_assumed), None):
        note(f"Assumed the zone {assumed.calendar.zone} where there is no CRON_TZ; see --tz.")
    note(f"The jobs run on any host with: raftctl worker run --allow-shell --queue {queue}")
    if users := sorted({job.user for job in crontab.jobs if job.user}):
        warn(
            f"the jobs name the accounts {', '.join(users)}. A worker that runs as another account"
            " refuses such a job, so give each account its own crontab, --queue and worker"
        )
    else:
        note("They run as the account of that worker.")


def _warn_of_leftovers(leftovers: list["Schedule"], is_refused: bool) -> None:
    for schedule in leftovers:
        rule = schedule.definition.options.get("cron") or "a fixed rate"
        warn(f"{schedule.name} ({rule}) is no longer in the crontab, but still fires")
    if leftovers and is_refused:
        warn("nothing was pruned, because the crontab has no jobs or has lines that were refused")
    elif leftovers:
        warn("import again with --prune to delete the old jobs")


def _warn_of_copies(client: "Client", crontab: Crontab, prefix: str) -> None:
    """The same crontab may have been imported before from a file of another name."""
    names = {job.name for job in crontab.jobs}
    for schedule in client.schedules(source=_SOURCE):
        other = (schedule.definition.options.get("source") or "").removeprefix(_SOURCE)
        if other != prefix and schedule.name.removeprefix(f"{other}-") in names:
            warn(f"{schedule.name} is the same job, imported with --name {other}; both fire")
