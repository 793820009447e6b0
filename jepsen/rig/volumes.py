"""File systems that the harness mounts, so that it can fill them or cut their power. Needs root."""

import errno
import fcntl
import os
import struct
import subprocess
from pathlib import Path

from raftsched.limits import KIB, MIB

_IMAGE_BYTES = 1024 * MIB  # The image is a sparse file.
_TMPFS_BYTES = 256 * MIB
# From linux/ext4.h.
_EXT4_IOC_SHUTDOWN = 0x8004587D
_EXT4_GOING_FLAGS_NOLOGFLUSH = 2


class VolumeError(Exception):
    pass


def _run(*command: str | Path) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise VolumeError(f"{command[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise VolumeError(f"{command[0]} failed: {error.stderr.strip()}") from None


class Volume:
    """A small tmpfs, which can be filled up."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ballast = path / "ballast"

    def mount(self) -> None:
        _run("mount", "-t", "tmpfs", "-o", f"size={_TMPFS_BYTES}", "jepsen", self.path)

    def unmount(self) -> None:
        if self.path.is_mount():
            _run("umount", self.path)

    def fill(self) -> None:
        """Take all the room that is left."""
        self._require_own(self.path.stat())
        with self._ballast.open("ab") as ballast:
            size, step = ballast.tell(), 64 * MIB
            while step >= KIB:
                try:
                    os.posix_fallocate(ballast.fileno(), size, step)
                    size += step
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    step //= 4

    def make_room(self) -> None:
        self._ballast.unlink(missing_ok=True)

    def _require_own(self, status: os.stat_result) -> None:
        """Refuse to go on unless it is mounted, or the fault would hit the host's file system."""
        if status.st_dev == self.path.parent.stat().st_dev:
            raise VolumeError(f"{self.path} is not mounted")


class Ext4Volume(Volume):
    """An ext4 image on a loop device, which can lose power. Unmounting detaches the device."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._image = path.with_suffix(".ext4")
        self._canary = path / "unsynced"

    def mount(self) -> None:
        if not self._image.exists():
            with self._image.open("wb") as image:
                image.truncate(_IMAGE_BYTES)
            _run("mkfs.ext4", "-q", "-m", "0", self._image)
        _run("mount", "-t", "ext4", "-o", "loop,noinit_itable", self._image, self.path)

    def cut_power(self) -> None:
        """Stop the file system without writing its journal or its dirty pages."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._require_own(os.fstat(descriptor))
            self._canary.write_bytes(b"written, and never synced")
            flags = struct.pack("I", _EXT4_GOING_FLAGS_NOLOGFLUSH)
            fcntl.ioctl(descriptor, _EXT4_IOC_SHUTDOWN, flags)
        finally:
            os.close(descriptor)

    def restore_power(self) -> bool:
        """Returns whether a write that was not synced is gone, as it should be."""
        self.unmount()
        self.mount()
        is_gone = not self._canary.exists() or not self._canary.read_bytes()
        self._canary.unlink(missing_ok=True)
        return is_gone
