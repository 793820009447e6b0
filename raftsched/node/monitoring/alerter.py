"""Checks the alert rules on the catalog's leader, and commits a notice when an alert changes."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import structs

from raftsched.core.catalog.alerts import ALERTS, Alert, AlertKind, GiveNotice
from raftsched.core.catalog.records import Reader, RecordName
from raftsched.core.catalog.settings import QUEUES
from raftsched.core.monitoring.forecast_counters import DeadLetterArrivals
from raftsched.core.monitoring.queue_scans import ReadBacklogs, ReadDeadLetters
from raftsched.core.ordering.queries import ReadOrderSummaries
from raftsched.limits import MINUTE_US
from raftsched.log import log
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.monitoring import alert_rules
from raftsched.node.monitoring.cluster_reader import (
    ClusterReader,
    Findings,
    Survey,
    total_backlogs,
    total_order_summaries,
)
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals

CHECK_S = 5
# An alert fires, or resolves, after this many consecutive checks, so a restart raises none.
STEADY_CHECKS = 3
# After a queue's first dead letter, further ones are reported together, at most this often.
GROUPING_US = 5 * MINUTE_US
NOTICES_A_STEP = 100


class Alerter:
    def __init__(self, group: Group, proposals: Proposals) -> None:
        self._group = group
        self._host = group.host
        self._proposals = proposals
        self._reader = ClusterReader(group.host)
        # For each alert, how many consecutive checks have disagreed with its stored state.
        self._streaks: Counter[RecordName] = Counter()
        # Summaries change at every check, so they are kept in memory and not in the log.
        self._summaries: dict[RecordName, str] = {}
        # For each survey, the term and index at which a partition last had nothing to report.
        self._empty_at: defaultdict[type, dict[int, tuple[int, int]]] = defaultdict(dict)

    def up_to_date(self, alert: Alert) -> Alert:
        """A stored alert, with the summary from the latest check that found its condition."""
        return structs.replace(alert, summary=self._summaries.get(alert.name, alert.summary))

    async def run(self) -> None:
        await self._host.settings.loaded()
        while True:
            await asyncio.sleep(CHECK_S)
            notices = await self._check()
            for start in range(0, len(notices), NOTICES_A_STEP):
                await self._proposals.commit(GiveNotice(notices[start : start + NOTICES_A_STEP]))
            for each in notices:
                event = "alert resolved" if each.is_resolved else "alert"
                log.warning(event, kind=str(each.kind), about=each.name[:2], summary=each.summary)

    async def _check(self) -> list[Alert]:
        reader, topology = self._reader, self._host.topology
        node_activity, backlogs, arrivals, orders = await asyncio.gather(
            reader.total_activity(),
            self._survey(ReadBacklogs()),
            self._survey(ReadDeadLetters()),
            self._survey_ordered_queues(),
        )
        found: dict[RecordName, str] = dict(alert_rules.of_nodes(topology))
        found.update(
            alert_rules.of_queues(
                DispatchPolicy(self._host.settings), node_activity.recent, total_backlogs(backlogs)
            )
        )
        found.update(alert_rules.of_ordered_queues(total_order_summaries(orders)))
        now_us = self._host.env.clock.wall_us()
        stored = dict(Reader(self._group.store, now_us).scan(ALERTS))
        earlier = {name: each for name, each in self._summaries.items() if name in stored}
        self._summaries = earlier | found
        if len(arrivals) == len(topology.map.partitions):
            self._summaries.update(_summaries_of_dead_letters(arrivals))
        dead = {
            name[:2]: stored.pop(name) for name in list(stored) if name[2] == AlertKind.DEAD_LETTERS
        }
        if min(len(backlogs), len(orders)) < len(topology.map.partitions):
            # A silent partition must not resolve a queue's alert.
            found = {name: "" for name in stored if name[0]} | found
        return [*self._changes(stored, found, now_us), *_of_dead_letters(dead, arrivals, now_us)]

    async def _survey_ordered_queues(self) -> dict[int, Findings]:
        if any(queue.ordered for queue in self._host.settings.of(QUEUES).values()):
            return await self._survey(ReadOrderSummaries())
        return {partition: [] for partition in self._host.topology.map.partitions}

    async def _survey(self, asked: Survey) -> dict[int, Findings]:
        """Asks each partition, unless it had nothing to report and has applied nothing since.

        A read costs a round of pings, which would keep waking the groups that are quiet.
        """
        topology = self._host.topology
        positions = {
            partition: (replica.term, replica.applied_index)
            for partition in topology.map.partitions
            if (leader := topology.leader_of(partition)) is not None
            for replica in [topology.statuses[leader].replicas[partition]]
        }
        unchanged = dict(positions.items() & self._empty_at[type(asked)].items())
        others = [each for each in topology.map.partitions if each not in unchanged]
        answers = await self._reader.from_partitions(asked, others)
        answers |= {partition: [] for partition in sorted(unchanged)}
        self._empty_at[type(asked)] = {p: at for p, at in positions.items() if answers.get(p) == []}
        return answers

    def _changes(
        self, stored: dict[RecordName, Alert], found: dict[RecordName, str], now_us: int
    ) -> Iterator[Alert]:
        changing = sorted(stored.keys() ^ found.keys())
        self._streaks = Counter({name: self._streaks[name] + 1 for name in changing})
        for name in (each for each in changing if self._streaks[each] >= STEADY_CHECKS):
            del self._streaks[name]
            if name in stored:
                alert = self.up_to_date(stored[name])
                yield structs.replace(alert, is_resolved=True, notice_us=now_us)
            else:
                yield Alert(AlertKind(name[2]), name[0], name[1], found[name], now_us, now_us)


def _summaries_of_dead_letters(answers: dict[int, Findings]) -> Iterator[tuple[RecordName, str]]:
    held: Counter[RecordName] = Counter()
    for queues in answers.values():
        for queue, dead_letters in queues:
            held[queue] += dead_letters.held
    for name, count in (+held).items():
        yield (*name, AlertKind.DEAD_LETTERS), f"{count} dead letter{'s' * (count > 1)}"


def _of_dead_letters(
    stored: dict[RecordName, Alert], answers: dict[int, Findings], now_us: int
) -> Iterator[Alert]:
    """The notices about dead letters. Such an alert fires as long as its queue has any."""
    latest: defaultdict[RecordName, dict[int, DeadLetterArrivals]] = defaultdict(dict)
    for name, alert in stored.items():
        latest[name] = {p: each for p, each in alert.arrivals.items() if p not in answers}
    for partition, queues in sorted(answers.items()):
        for name, dead_letters in queues:
            latest[name][partition] = DeadLetterArrivals(dead_letters.count, dead_letters.last_us)
    for name, by_partition in latest.items():
        old = stored.get(name) or Alert(AlertKind.DEAD_LETTERS, name[0], name[1], "", now_us, 0)
        count = sum(
            _since(old.arrivals.get(p, DeadLetterArrivals()), each)
            for p, each in by_partition.items()
        )
        if not by_partition:
            yield structs.replace(old, is_resolved=True, notice_us=now_us)
        elif count and now_us - old.notice_us >= GROUPING_US:
            summary = f"{count} new dead letter{'s' * (count > 1)}"
            yield structs.replace(old, summary=summary, notice_us=now_us, arrivals=by_partition)


def _since(earlier: DeadLetterArrivals, later: DeadLetterArrivals) -> int:
    """How many arrived between two readings. A changed count that did not grow has been reset."""
    if later == earlier:
        return 0
    return later.count - earlier.count if later.count > earlier.count else later.count
