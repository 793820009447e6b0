"""A backup's directory. docs/recovery.md specifies the format, which is fixed for good.

manifest.json    what the backup is of, and what each group's file holds
group-N.gz       the blocks of group N, each after its length and its CRC-32
SHA256SUMS       of all the others, as `sha256sum` writes it. Written last, it marks a whole backup.
"""

import gzip
import hashlib
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from msgspec import MsgspecError, json

from raftsched import limits
from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.v1.backup_service_pb2 import Block

FORMAT = 1
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"

_FRAME = struct.Struct(">II")
_CHECKSUM_LINE = re.compile(rb"^([0-9a-f]{64}) [ *](\S+)\r?$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class BackedUpGroup:
    """What a backup holds of one Raft group, and when that group's snapshot was taken."""

    id: int
    """The partition, or 0 for the catalog."""
    take_time: datetime
    first_slot: int
    last_slot: int
    blocks: int


@dataclass(frozen=True, slots=True)
class Backup:
    """A backup's manifest: which cluster it is of, and what it holds of each Raft group."""

    format: int
    id: str
    cluster_id: str
    state_format: int
    groups: list[BackedUpGroup]

    @property
    def partitions(self) -> int:
        return len(self.groups) - 1

    @property
    def take_time(self) -> datetime:
        """The backup holds every write that was acknowledged before this time."""
        return min(group.take_time for group in self.groups)


@dataclass
class _Version:
    format: int


def group_file(group: int) -> str:
    return f"group-{group}.gz"


@contextmanager
def file_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise FailedPrecondition(f"cannot use {error.filename or directory}: {cause}") from None


class BackupWriter:
    """Writes a backup directory. The files hold payloads, so only their owner may read them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._open = ExitStack()
        self._groups: dict[int, gzip.GzipFile] = {}
        self._names: list[str] = []
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(path.name != "lost+found" for path in directory.iterdir()):
            raise FailedPrecondition(f"{directory} is not empty; a backup needs a new directory")
        with suppress(PermissionError):  # It may be a volume that belongs to another account.
            directory.chmod(0o700)

    def add(self, group: int, block: Block | None) -> None:
        """Append a block to the group's file. With None, only make sure that the file exists."""
        if group not in self._groups:
            file = self._open.enter_context(self._create(group_file(group)))
            self._groups[group] = self._open.enter_context(gzip.GzipFile("", "wb", 1, file, 0))
        if block is not None:
            self._groups[group].write(_FRAME.pack(len(block.data), block.checksum) + block.data)

    def finish(self, backup: Backup) -> None:
        self._open.close()
        with self._create(MANIFEST) as file:
            file.write(json.format(json.encode(backup)) + b"\n")
        lines = [f"{_sha256(self._directory / name)}  {name}\n" for name in self._names]
        with self._create(CHECKSUMS) as file:
            file.write("".join(lines).encode())
        for directory in (self._directory, self._directory.resolve().parent):
            descriptor = os.open(directory, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def discard(self) -> None:
        with suppress(OSError):
            self._open.close()
        for name in self._names:
            (self._directory / name).unlink(missing_ok=True)
        self._groups, self._names = {}, []

    @contextmanager
    def _create(self, name: str) -> Iterator[BinaryIO]:
        path = self._directory / name
        path.touch(mode=0o600, exist_ok=False)
        self._names.append(name)
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


def verify_backup(
    directory: str | os.PathLike[str], on_progress: Callable[[int], object] = lambda _: None
) -> Backup:
    """Read all of a backup, and raise if any of it is missing or damaged. It needs no cluster.

    `on_progress` is called with the number of blocks read so far.
    """
    path, done = Path(directory), 0
    with file_errors(path):
        backup, sums = _read_manifest(path)
        for group in backup.groups:
            _check_sum(path, group_file(group.id), sums)
            start = done
            for done, _ in enumerate(read_blocks(path, group.id), start + 1):
                on_progress(done)
            if done - start != group.blocks:
                raise _damaged(path / group_file(group.id), f"it must have {group.blocks} blocks")
    return backup


def read_manifest(directory: Path) -> Backup:
    with file_errors(directory):
        return _read_manifest(directory)[0]


def read_blocks(directory: Path, group: int) -> Iterator[Block]:
    path = directory / group_file(group)
    try:
        with gzip.open(path) as file:
            while frame := file.read(_FRAME.size):
                size, checksum = _FRAME.unpack(frame)
                data = file.read(min(size, limits.MAX_BLOCK_BYTES))
                if len(data) != size or zlib.crc32(data) != checksum:
                    raise _damaged(path, "a block does not match its checksum")
                yield Block(data=data, checksum=checksum)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise _damaged(path, str(error)) from None


def _read_manifest(directory: Path) -> tuple[Backup, dict[str, str]]:
    names = {path.name for path in directory.iterdir()}
    if not names & {MANIFEST, CHECKSUMS, group_file(0)}:
        raise InvalidArgument(f"{directory} holds no backup: it has no {MANIFEST}")
    if CHECKSUMS not in names:
        raise _damaged(directory, f"it has no {CHECKSUMS}, so the backup never finished")
    listed = _CHECKSUM_LINE.findall(
        _read_small(directory / CHECKSUMS).removeprefix(b"\xef\xbb\xbf")
    )
    sums = {os.fsdecode(name): digest.decode() for digest, name in listed}
    _check_sum(directory, MANIFEST, sums)
    try:
        content = _read_small(directory / MANIFEST)
        if (version := json.decode(content, type=_Version).format) > FORMAT:
            raise FailedPrecondition(
                f"the backup has format {version}, and this release knows formats up to {FORMAT};"
                " run a newer release",
                "NEWER_FORMAT",
            )
        backup = json.decode(content, type=Backup)
    except (MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(directory / MANIFEST, str(error)) from None
    if [group.id for group in backup.groups] != list(range(max(len(backup.groups), 2))):
        raise _damaged(directory / MANIFEST, "it does not list the catalog and each partition")
    if not (0 <= backup.state_format < 2**31 and all(map(_is_in_range, backup.groups))):
        raise _damaged(directory / MANIFEST, "a format, a slot or a time is out of range")
    return backup, sums


def _is_in_range(group: BackedUpGroup) -> bool:
    """A restore sends the time last, and must not find it wrong after it has loaded everything."""
    return (
        0 <= group.first_slot < limits.SLOTS
        and group.take_time.tzinfo is not None
        and 0 <= group.take_time.timestamp() < limits.LATEST_TIME_US // limits.SECOND_US
    )


def _read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(limits.MIB)


def _check_sum(directory: Path, name: str, sums: dict[str, str]) -> None:
    if name not in sums:
        raise _damaged(directory / CHECKSUMS, f"it does not list {name}")
    if _sha256(directory / name) != sums[name]:
        raise _damaged(directory / name, f"it does not match its line in {CHECKSUMS}")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _damaged(path: Path, cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"{path} is damaged: {cause}", "DAMAGED_BACKUP")
