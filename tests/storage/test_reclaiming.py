import asyncio
import random

from raftsched.limits import KIB, MIB
from tests.processes.rig import until


def test_what_is_deleted_frees_its_room_with_no_more_writes(directory, tmp_path):
    def stored_bytes():
        directory.reclaim_space(eagerly=True)
        return sum(path.stat().st_size for path in list(tmp_path.glob("state/1/*.sst")))

    store, noise = directory.open_state(1, create=True), random.Random(0)
    for changes in ({b"%d" % n: noise.randbytes(KIB) for n in range(4000)}, None):
        store.write(changes or {b"%d" % n: None for n in range(4000)})
        asyncio.run(store.sync())
    assert sum(path.stat().st_size for path in tmp_path.glob("state/1/*.sst")) > 3 * MIB
    until(lambda: stored_bytes() < MIB)
    store.close()
