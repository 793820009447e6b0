"""Loads a backup into an unused group, through its log and in bounded steps.

The steps are to claim the group, clear it, load each block and finish. Throughout, the group's
leader is a `Restorer`, which proposes nothing else.
"""

from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct, msgpack

from raftsched.core.backup import blocks
from raftsched.core.machine.requests import Refusal, Request
from raftsched.core.machine.write_back import WriteBack
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store


class RestorePhase(IntEnum):
    CLAIMED = 1  # Writes that were on their way may still land.
    CLEARING = 2
    LOADING = 3
    DONE = 4


class RestoreProgress(Struct, array_like=True, tag="ok"):
    backup_id: str
    phase: RestorePhase
    next_block: int = 0
    cleared_through: bytes = b""


class RestoreAction(IntEnum):
    CHECK = 1  # Whether a claim would succeed. It never reaches the log.
    CLAIM = 2
    CLEAR = 3
    LOAD = 4
    FINISH = 5


class Restore(Request[RestoreProgress | Refusal], tag="restore"):
    action: RestoreAction
    backup_id: str
    number: int = 0  # of the block; to finish, of all the blocks
    block: bytes = b""
    taken_us: int = 0  # to finish


_IN_USE = Refusal.of(
    FailedPrecondition(
        "the cluster holds tasks, schedules or workflows; restore a backup into a new one",
        "NOT_EMPTY",
    )
)
_TAKEN_OVER = Refusal.of(FailedPrecondition("the restore of another backup has taken over"))
_OUT_OF_TURN = Refusal.of(FailedPrecondition("the restore is at another step; begin it again"))


def is_under_way(store: Store) -> bool:
    return store.get(keys.RESTORING) is not None


def read_progress(store: Store) -> RestoreProgress | None:
    stored = store.get(keys.RESTORE_PROGRESS)
    return None if stored is None else msgpack.decode(stored, type=RestoreProgress)


def claim(store: Store, backup_id: str) -> RestoreProgress | Refusal:
    """The answer that a claim for this backup would get. It changes nothing."""
    progress = read_progress(store)
    if progress is not None and progress.backup_id == backup_id:
        return progress
    if progress is not None and progress.phase in (RestorePhase.CLEARING, RestorePhase.LOADING):
        return RestoreProgress(backup_id, RestorePhase.CLEARING)
    return _IN_USE if _is_in_use(store) else RestoreProgress(backup_id, RestorePhase.CLAIMED)


def apply(
    store: WriteBack,
    changes: dict[bytes, bytes | None],
    command: Restore,
    resume: Callable[[], Changes],
) -> RestoreProgress | Refusal:
    """Apply one step, adding its writes to `changes`. The last step also adds those of `resume`."""
    if keys.RESTORE_PROGRESS in changes:
        return Refusal.of(Unavailable("another step of the restore is in the same entry"))
    # A backup's tasks are written as raw bytes, which the cache cannot return as records. So the
    # previous step's writes must reach the store first.
    store.drain()
    store.expect_bytes(len(command.block))
    if command.action is RestoreAction.CLAIM:
        answer = claim(store, command.backup_id)
        if answer == RestoreProgress(command.backup_id, RestorePhase.CLAIMED) and not is_under_way(
            store
        ):
            changes[keys.RESTORING] = b""
    elif (progress := read_progress(store)) is None or progress.backup_id != command.backup_id:
        answer = _TAKEN_OVER
    elif command.action is RestoreAction.CLEAR:
        answer = _clear(store, changes, progress)
    elif command.action is RestoreAction.LOAD:
        answer = _load(changes, progress, command)
    else:
        answer = _finish(changes, progress, command, resume)
    if isinstance(answer, RestoreProgress):
        changes[keys.RESTORE_PROGRESS] = msgpack.encode(answer)
    return answer


def _is_in_use(store: Store) -> bool:
    prefixes = keys.TASKS, keys.SCHEDULES, keys.WORKFLOWS
    return any(next(store.scan(prefix, keys.end_of(prefix)), None) for prefix in prefixes)


def _clear(
    store: Store, changes: dict[bytes, bytes | None], progress: RestoreProgress
) -> RestoreProgress | Refusal:
    if progress.phase is RestorePhase.CLAIMED and _is_in_use(store):
        changes.update({keys.RESTORING: None, keys.RESTORE_PROGRESS: None})
        return _IN_USE
    if progress.phase > RestorePhase.CLEARING:
        return progress
    if not (found := blocks.take(store.scan(progress.cleared_through + b"\0", b"\xff"))):
        return RestoreProgress(progress.backup_id, RestorePhase.LOADING)
    changes.update({key: None for key, _ in found})
    return RestoreProgress(progress.backup_id, RestorePhase.CLEARING, cleared_through=found[-1][0])


def _load(
    changes: dict[bytes, bytes | None], progress: RestoreProgress, command: Restore
) -> RestoreProgress | Refusal:
    if command.number < progress.next_block:
        return progress
    if (progress.phase, progress.next_block) != (RestorePhase.LOADING, command.number):
        return _OUT_OF_TURN
    changes.update(blocks.decode(command.block))
    return RestoreProgress(progress.backup_id, RestorePhase.LOADING, command.number + 1)


def _finish(
    changes: dict[bytes, bytes | None],
    progress: RestoreProgress,
    command: Restore,
    resume: Callable[[], Changes],
) -> RestoreProgress | Refusal:
    if progress.phase < RestorePhase.LOADING or progress.next_block != command.number:
        return _OUT_OF_TURN
    if progress.phase is RestorePhase.LOADING:
        changes.update({**resume(), keys.RESTORING: None})
    return RestoreProgress(progress.backup_id, RestorePhase.DONE, progress.next_block)
