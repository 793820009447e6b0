"""Durable changes to files and directories."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raftsched.storage.interface import StorageError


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
