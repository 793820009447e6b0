"""Applies the catalog's log, and remembers recent writes so that each is safe to repeat."""

import hashlib
from functools import partial
from itertools import islice

from msgspec import Raw, Struct, msgpack

from raftsched.core.backup import restore
from raftsched.core.backup.after_loss import ResumeAfterLoss
from raftsched.core.backup.restore import Restore
from raftsched.core.catalog import changes
from raftsched.core.catalog.cluster_map import ClusterMap
from raftsched.core.catalog.records import Edit, Version
from raftsched.core.machine.entry import Applied, decode_batch, mark_among
from raftsched.core.machine.registry import AnyCatalogCommand, AnyGroupCommand
from raftsched.core.machine.requests import Mark, Refusal, Request
from raftsched.core.machine.write_back import WriteBack
from raftsched.errors import RaftschedError
from raftsched.limits import REQUEST_MEMORY_US
from raftsched.storage import keys
from raftsched.storage.interface import StorageError, Store
from raftsched.timing.clock import ceil_ms

# Each write remembers one answer and deletes up to this many expired ones.
_FORGOTTEN_PER_WRITE = 8


class Written(Struct, array_like=True):
    version: Version  # A cache of this version holds the write.
    refusal: Refusal | None
    answer: Raw


class CatalogWrite(Request[Written], tag="write"):
    """Wraps a caller's command. A repeat with the same request id gets the first answer."""

    request_id: str
    actor: str
    command: AnyCatalogCommand

    @property
    def since_format(self) -> int:
        return self.command.since_format


class Preview(Request[Raw], tag="preview"):
    """Asks the leader what a command would answer, without changing anything or logging it."""

    command: AnyCatalogCommand


class _Remembered(Struct, array_like=True):
    until_ms: int
    written: Written


_decode_command = msgpack.Decoder(CatalogWrite | AnyCatalogCommand | AnyGroupCommand).decode


def founding_state(cluster_map: ClusterMap) -> dict[bytes, bytes | None]:
    epoch = changes.new_epoch(cluster_map.founded_us)
    return {keys.CLUSTER_MAP: msgpack.encode(cluster_map), **epoch}


def apply(store: WriteBack, data: bytes | memoryview) -> Applied:
    _, now_us, encoded = decode_batch(data)
    batch = [_decode_command(command) for command in encoded]
    applied = Applied({}, [], mark_among(batch))
    for command in batch:
        edit = Edit(store, now_us, applied.changes)
        if isinstance(command, CatalogWrite):
            applied.answers.append(_write_once(edit, command))
        elif isinstance(command, Mark):
            applied.answers.append(None)
        elif isinstance(command, ResumeAfterLoss):
            _resume_after_loss(edit, command.cluster_map)
            applied.answers.append(None)
        elif isinstance(command, Restore):
            resume = partial(_next_epoch, edit)
            applied.answers.append(restore.apply(store, applied.changes, command, resume))
        else:
            applied.answers.append(_attempt(edit, command))
            changes.close_version(edit)
        applied.changes.update(edit.changes)
    return applied


def preview(store: Store, now_us: int, command: AnyCatalogCommand) -> object:
    """What applying the command would answer."""
    return command.apply(Edit(store, now_us, {}))


def _next_epoch(edit: Edit, after_us: int = 0) -> dict[bytes, bytes | None]:
    return changes.new_epoch(max(edit.now_us, edit.version[0] + 1, after_us + 1))


def _resume_after_loss(edit: Edit, cluster_map: ClusterMap) -> None:
    edit.changes.update(_next_epoch(edit, cluster_map.founded_us))
    edit.put_key(keys.CLUSTER_MAP, msgpack.encode(cluster_map))


def _attempt(edit: Edit, command: AnyCatalogCommand) -> object:
    try:
        return command.apply(edit)
    except StorageError:
        raise
    except RaftschedError as error:
        edit.undo()
        return Refusal.of(error)


def _write(edit: Edit, write: CatalogWrite) -> Written:
    edit.actor = write.actor
    answer = _attempt(edit, write.command)
    changes.close_version(edit)
    if isinstance(answer, Refusal):
        return Written(edit.version, answer, Raw(msgpack.encode(None)))
    return Written(edit.version, None, Raw(msgpack.encode(answer)))


def _write_once(edit: Edit, write: CatalogWrite) -> Written:
    request = msgpack.encode((write.request_id, write.command))
    digest, now_ms = hashlib.blake2b(request, digest_size=16).digest(), edit.now_us // 1000
    stored = edit.get_key(keys.catalog_request(digest))
    earlier = None if stored is None else msgpack.decode(stored, type=_Remembered)
    if earlier is not None and earlier.until_ms >= now_ms:
        return earlier.written
    written = _write(edit, write)
    if earlier is not None:
        edit.put_key(keys.catalog_request_expiry(earlier.until_ms, digest), None)
    _forget_expired(edit, now_ms)
    until_ms = ceil_ms(edit.now_us + REQUEST_MEMORY_US)
    edit.put_key(keys.catalog_request(digest), msgpack.encode(_Remembered(until_ms, written)))
    edit.put_key(keys.catalog_request_expiry(until_ms, digest), digest)
    return written


def _forget_expired(edit: Edit, now_ms: int) -> None:
    expired = edit.scan_keys(keys.HISTORY, keys.catalog_request_expiry(now_ms, b""))
    for expiry, digest in list(islice(expired, _FORGOTTEN_PER_WRITE)):
        edit.put_key(expiry, None)
        edit.put_key(keys.catalog_request(digest), None)
