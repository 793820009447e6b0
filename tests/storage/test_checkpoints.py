import asyncio
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from msgspec import structs

from raftsched.storage.data_directory import DataDirectory
from raftsched.storage.interface import Chunk, StorageError

SOURCE, TARGET = 1, 2
ITEMS = {b"%04d" % number: Random(number).randbytes(10_000) for number in range(250)}


async def chunks_of_source(disk):
    with closing(disk.open_state(TARGET, create=True)) as target:
        target.write({b"old": b"state"})
        await target.sync()
    with closing(disk.open_state(SOURCE, create=True)) as source:
        source.write(ITEMS)
        checkpoint = disk.checkpoint(SOURCE)
        source.write({b"later": b""})
        chunks = []
        while chunk := await checkpoint.next_chunk():
            chunks.append(chunk)
        checkpoint.discard()
    return chunks


def receive(disk, alter=lambda chunks: chunks):
    disk.open_log(create=True).close()

    async def transfer():
        chunks = alter(await chunks_of_source(disk))
        incoming = disk.receive_checkpoint(TARGET)
        for chunk in chunks:
            await incoming.add(chunk)
        assert await incoming.verify(b"0000") == ITEMS[b"0000"]
        return incoming

    return asyncio.run(transfer())


def target_items(disk):
    with closing(disk.open_state(TARGET, create=False)) as store:
        return dict(store.freeze())


def test_a_checkpoint_replaces_the_state_with_the_source_as_it_was(disk):
    receive(disk).install().close()
    assert target_items(disk) == ITEMS


def test_a_damaged_chunk_is_refused_and_the_old_state_stays(disk):
    def damaged(chunks):
        return [structs.replace(chunks[0], data=chunks[0].data[:-1] + b"?"), *chunks[1:]]

    with pytest.raises(StorageError, match="damaged"):
        receive(disk, damaged)
    assert target_items(disk) == {b"old": b"state"}


def test_a_checkpoint_that_lacks_a_chunk_does_not_verify(directory):
    def without_a_table_chunk(chunks):
        chunks.remove(next(chunk for chunk in chunks if chunk.file.endswith(".sst")))
        return chunks

    with pytest.raises(StorageError):
        receive(directory, without_a_table_chunk)


def test_a_chunk_stays_inside_its_transfer(directory, tmp_path):
    with pytest.raises(StorageError):
        receive(directory, lambda _: [Chunk("../stray", b"", 0)])
    assert list(tmp_path.rglob("stray")) == []


class Crash(BaseException):
    pass


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_crash_while_installing_leaves_one_whole_state_and_no_leftovers(
    directory, tmp_path, monkeypatch, renames
):
    incoming, rename, done = receive(directory), Path.replace, []

    def rename_until_the_crash(source, target):
        if len(done) < renames:
            done.append(rename(source, target))
        if len(done) == renames:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Path, "replace", rename_until_the_crash)
        incoming.install()
    directory.close()
    with closing(DataDirectory(tmp_path)) as restarted:
        restarted.open_log(create=False).close()
        assert target_items(restarted) == (ITEMS if renames == 2 else {b"old": b"state"})
    assert sorted(path.name for path in (tmp_path / "state").iterdir()) == ["1", "2"]
    assert list((tmp_path / "transfers").iterdir()) == []
