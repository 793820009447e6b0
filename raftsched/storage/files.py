"""File helpers: durable renames, private permissions, and telling shortages from damage."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raftsched.storage.interface import StorageError

# Shortages are recognized by their messages, since RocksDB and `threading` give no error code.
_SHORTAGES = (
    *(os.strerror(each) for each in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)),
    *(os.strerror(each) for each in (errno.ENOSPC, errno.EDQUOT)),
    "MemoryError",  # as the process that checks a store reports it
    "can't start new thread",
    "lock hold by current process",  # A store that failed in a shortage is not freed yet.
)


def is_shortage(error: BaseException) -> bool:
    """Whether descriptors, memory, threads or disk space ran out, which is no damage."""
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SHORTAGES):
        return True
    return error.__cause__ is not None and is_shortage(error.__cause__)


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(str(error)) from error


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(source: Path, target: Path) -> None:
    fsync(source)
    source.replace(target)
    fsync(target.parent)


def make_private(path: Path) -> None:
    """Takes away all access but the owner's, unless the path is gone or is another account's."""
    with suppress(FileNotFoundError, PermissionError):
        mode = stat.S_IMODE(path.stat().st_mode)
        # The sticky bit marks a directory that is meant to be shared, such as /tmp.
        if mode & 0o077 and not mode & stat.S_ISVTX:
            path.chmod(mode & ~0o077)
