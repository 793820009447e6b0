"""Reading all of a store's files, to find damage that its user has not met."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing, suppress
from random import Random

import pytest
import rocksdict

from raftsched.errors import Unavailable
from raftsched.storage import verify
from raftsched.storage.interface import StorageError

ITEMS = {b"%04d" % number: Random(number).randbytes(1000) for number in range(500)}


@pytest.fixture
def store(directory):
    directory.open_log(create=True).close()
    with closing(directory.open_state(1, create=True)) as store:
        store.write(ITEMS)
        asyncio.run(store.sync())
        yield store


def flip_a_bit(tmp_path):
    [table] = tmp_path.glob("state/1/*.sst")
    with table.open("r+b") as file:
        file.seek(table.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def test_a_flipped_bit_is_found_even_if_the_cache_hides_it(directory, store, tmp_path):
    assert dict(store.freeze()) == ITEMS
    assert asyncio.run(directory.find_damage(1)) is None
    flip_a_bit(tmp_path)
    assert dict(store.freeze()) == ITEMS
    assert "checksum mismatch" in asyncio.run(directory.find_damage(1))


def test_a_flipped_bit_in_a_checkpoint_is_found_at_both_ends(directory, store, tmp_path):
    flip_a_bit(tmp_path)

    async def transfer():
        outgoing, incoming = directory.checkpoint(1), directory.receive_checkpoint(2)
        assert "checksum mismatch" in await outgoing.find_damage()
        while chunk := await outgoing.next_chunk():
            await incoming.add(chunk)
        with pytest.raises(StorageError, match="checksum mismatch"):
            await incoming.verify(b"0000")

    asyncio.run(transfer())


def test_a_store_that_is_being_compacted_is_not_taken_for_damaged(directory, store):
    async def keep_writing():
        store.compact(eagerly=True)
        while True:
            store.write(ITEMS)
            await store.sync()

    async def check():
        writing = asyncio.create_task(keep_writing())
        for _ in range(5):
            assert await directory.find_damage(1) is None
        writing.cancel()

    asyncio.run(check())


def test_a_check_that_cannot_run_is_no_finding(directory, store, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(Unavailable, match="status 1"):
        asyncio.run(directory.find_damage(1))


def test_a_store_opens_after_a_reader_died_while_rewriting_rocksdicts_settings(directory, tmp_path):
    directory.open_state(1, create=True).close()
    (tmp_path / "state/1/rocksdict-config.json").write_bytes(b"")
    directory.open_state(1, create=False).close()


def test_a_reader_leaves_nothing_in_place_of_a_store_that_moves(directory, tmp_path, monkeypatch):
    directory.open_state(1, create=True).close()
    path, open_store = tmp_path / "state/1", rocksdict.Rdict

    def move_then_open(*arguments):
        if not (replaced := path.with_suffix(".replaced")).exists():
            path.rename(replaced)  # Installing a checkpoint begins like this.
        return open_store(*arguments)

    monkeypatch.chdir(tmp_path)  # This undoes the reader's own change of directory afterwards.
    monkeypatch.setattr(rocksdict, "Rdict", move_then_open)
    with suppress(Exception):  # Nobody heeds what it finds in a store that was replaced.
        verify._read(str(path), paced=False)
    assert [each.name for each in path.parent.iterdir()] == ["1.replaced"]


def test_a_reader_whose_node_has_died_logs_no_traceback(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-P", verify.__file__, str(tmp_path / "gone"), "paced"]
    with os.fdopen(writing, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr == b""
