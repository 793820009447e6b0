"""Reads a whole RocksDB directory, so that RocksDB checks the checksum of every block.

It runs as a process of its own. rocksdict holds the interpreter's lock while it reads, so on a
thread a failing sector or a long run of deleted keys would stall the node's event loop. A new
process also has an empty block cache, where the node's own would hide damage to the files.

The file imports nothing of raftsched, so that the process starts in a few milliseconds.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import rocksdict

# A paced reader rests this many times as long as it has worked.
_REST_FACTOR = 4
_STEP_S = 0.02
_POLL_S = 0.02
_OPEN_TRIES = 5
_MAX_REPORT_CHARACTERS = 500  # It must fit the pipe, which is read only at the end.


async def read_through(path: Path, *, paced: bool) -> str | None:
    """Returns RocksDB's error, or None if all was read. Raises OSError if the check did not run."""
    command = [sys.executable, "-P", __file__, str(path), "paced" if paced else "at-once"]
    # asyncio's own subprocesses would fork, which gRPC's threads do not allow for.
    with subprocess.Popen(  # noqa: ASYNC220
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    ) as reader:
        try:
            while reader.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
        finally:
            reader.kill()
        complaint = reader.communicate()[0].decode(errors="replace")
    if reader.returncode:
        raise OSError(f"the process that reads {path} ended with status {reader.returncode}")
    return complaint or None


def _open(path: str) -> Any:
    """Opens the store read-only, and tries again if its files changed meanwhile.

    The node may be compacting the store, and deleting files that the reader was about to open. Once
    the store is open all its files are too, and deleting them does the reader no harm.
    """
    table = rocksdict.BlockBasedOptions()
    table.set_cache_index_and_filter_blocks(True)  # Otherwise memory would grow with the data.
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_max_open_files(-1)
    # Even to read, rocksdict makes the directory and writes a file in it. If the node had just
    # moved the store aside, that would be in the way of its replacement.
    os.chdir(path)
    for _ in range(_OPEN_TRIES):
        files = set(Path().iterdir())
        try:
            read_only = rocksdict.AccessType.read_only()
            return rocksdict.Rdict(".", options, {"default": options}, read_only)
        except Exception:
            if files == set(Path().iterdir()):
                raise
    sys.exit(f"{path} changes too fast to be opened")


def _read(path: str, *, paced: bool) -> None:
    node, store = os.getppid(), _open(path)
    cursor = store.iter()
    cursor.seek_to_first()
    while cursor.valid():
        began = time.monotonic()
        while cursor.valid() and time.monotonic() - began < _STEP_S:
            cursor.next()
        if os.getppid() != node:
            sys.exit(1)  # The node was killed, and nobody waits for the answer.
        if paced:
            time.sleep(_REST_FACTOR * (time.monotonic() - began))
    cursor.status()  # A damaged block ends the scan as if it were complete.


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the node was killed, end without a word.
    try:
        _read(sys.argv[1], paced=sys.argv[2] == "paced")
    except Exception as error:
        complaint = str(error) or repr(error)
        sys.stdout.buffer.write(complaint[:_MAX_REPORT_CHARACTERS].encode(errors="replace"))
