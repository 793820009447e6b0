"""Checks that every tick of a schedule is accounted for once, and that runs obey `overlap`."""

from collections import Counter
from itertools import pairwise

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Declared, Listed, Requested
from raftsched.client.enums import RunCause
from raftsched.ids import root_of
from raftsched.limits import MAX_CLOCK_SKEW_US


def one_per_tick(index: Index) -> Finding:
    """Each tick has exactly one run or lies in exactly one skip record, and no run is early.

    A trigger makes one run more, and a backfill one more for each of its ticks.
    """
    finding = Finding()
    for name, declared in index.declared.items():
        if (listed := index.listed.get(name)) is None:
            finding.doubts.append(f"the runs of {name} were not read at the end")
        elif listed.exists or declared.answer is Answer.OK:
            _match_ticks(declared, listed, finding)
            _match_requests(declared, listed, index.requested[name], finding)
    ticks = {run.task: run.tick_us for listed in index.listed.values() for run in listed.runs}
    for task, events in index.runs.items():
        if events.starts and task not in ticks and root_of(task) in index.listed:
            finding.problems.append(f"{task} ran, and its schedule does not list it")
        elif events.starts and events.starts[0].at_us < ticks.get(task, 0):
            finding.problems.append(f"{task} started before its tick")
    return finding


def _match_ticks(declared: Declared, listed: Listed, finding: Finding) -> None:
    name, grid = (
        declared.schedule,
        range(declared.first_us, declared.last_us + 1, declared.every_us),
    )
    accounts = Counter(run.tick_us for run in listed.runs if run.cause is RunCause.TICK)
    for skip in listed.skips:
        ticks = range(skip.first_us, skip.last_us + 1, declared.every_us)
        accounts.update(ticks)
        if len(ticks) != skip.count:
            finding.problems.append(f"{name} counts {skip.count} in a skip of {len(ticks)} ticks")
    finding.problems += [f"{name} has no tick at {at}" for at in accounts if at not in grid]
    # A schedule owes every tick from its creation on. An answered call created it before it ended;
    # an unanswered one may still be on its way, and take effect at any later time.
    created_by_us = declared.ended_us
    if declared.answer is Answer.UNKNOWN:
        created_by_us = max(created_by_us, listed.created_us)
    from_us = min([created_by_us + MAX_CLOCK_SKEW_US, *accounts])
    for tick_us in (each for each in grid if each >= from_us):
        finding.judged += 1
        if (count := accounts[tick_us]) != 1:
            finding.problems.append(f"{name} has {count} runs or skips for the tick at {tick_us}")


def _match_requests(
    declared: Declared, listed: Listed, requests: list[Requested], finding: Finding
) -> None:
    # Runs are counted by cause and tick. A triggered run has no tick, so it counts under zero.
    made = Counter[tuple[RunCause, int]](
        (run.cause, run.tick_us if run.cause is RunCause.BACKFILL else 0)
        for run in listed.runs
        if run.cause is not RunCause.TICK
    )
    asked = {answer: Counter[tuple[RunCause, int]]() for answer in Answer}
    for each in requests:
        ticks = range(each.first_us, each.last_us + 1, declared.every_us)
        asked[each.answer].update((each.cause, tick_us) for tick_us in ticks)
    for extra in made | asked[Answer.OK]:
        finding.judged += 1
        least = asked[Answer.OK][extra]
        if not least <= made[extra] <= least + asked[Answer.UNKNOWN][extra]:
            finding.problems.append(
                f"{declared.schedule} has {made[extra]} runs for {least} acknowledged calls:"
                f" {extra[0].lower()} {extra[1]}"
            )


def no_overlap(index: Index) -> Finding:
    """Unless overlap is allowed, a run is leased only after the one before it has ended."""
    finding = Finding()
    for name, declared in index.declared.items():
        if declared.may_overlap or name not in index.listed:
            continue
        runs = sorted(index.listed[name].runs, key=lambda run: run.tick_us)
        started = [run for run in runs if run.task in index.runs and index.runs[run.task].starts]
        # Runs of ticks must go in tick order. Triggered and backfilled runs may come anywhere
        # between.
        by_tick = [run.task for run in started if run.cause is RunCause.TICK]
        by_lease = sorted((run.task for run in started), key=lambda t: _first_token(index.runs[t]))
        for earlier, later in dict.fromkeys([*pairwise(by_tick), *pairwise(by_lease)]):
            finding.judged += 1
            if _overlaps(index.runs[earlier], index.runs[later]):
                finding.problems.append(f"{later} started before {earlier} had ended")
    return finding


def _first_token(events: TaskEvents) -> int:
    return min(start.token for start in events.starts)


def _overlaps(earlier: TaskEvents, later: TaskEvents) -> bool:
    """A handler that has lost its lease may still be running, so only live leases count."""
    last_token = max(start.token for start in earlier.starts)
    return last_token > _first_token(later) or any(
        receipt.accepted and receipt.sent_us > later.starts[0].at_us for receipt in earlier.receipts
    )
