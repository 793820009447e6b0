"""Has a partition's indexes built for the tasks that format 1 stored, in bounded steps."""

from raftsched.core.finding.building import IndexProgress, IndexTasks, plan_step, read_progress
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals


async def build_indexes(group: Group, proposals: Proposals) -> None:
    progress, formats = read_progress(group.store), group.host.peers.formats
    if progress is not None and not progress.next_key:
        return
    if formats.in_use < 2:
        await group.host.ticker.until(lambda: formats.in_use >= 2)
    if progress is None:
        # The scan begins after this entry, so each task is either seen by it or entered when made.
        await proposals.commit(IndexTasks([], progress := IndexProgress()))
    while progress.next_key:
        step = plan_step(group.store, progress)
        await proposals.commit(step, tasks=len(step.task_keys), yields=True)
        progress = step.progress
