"""A real node, with a clock that can be set, links through proxies, and points to crash at.

The product has no hooks for any of this: its own functions are wrapped from outside.
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from msgspec import json

from jepsen.rig.arguments import CRASHING, LOG_ENTRIES, REFUSING, NodeArguments
from jepsen.rig.controls import Controls, CrashPoint
from raftsched import server
from raftsched.addresses import Address
from raftsched.core.machine.write_back import WriteBack
from raftsched.errors import RaftschedError
from raftsched.node.environment import Greeting, LinkSender, Tuning
from raftsched.node.network.tcp import TcpNetwork
from raftsched.storage import checkpoints
from raftsched.storage.checkpoints import IncomingFiles
from raftsched.storage.interface import Changes
from raftsched.storage.rocks import LogStore, StateStore

# A trim drops a quarter of the log at least. A conflict drops only a few uncommitted entries.
_TRIM_ENTRIES = LOG_ENTRIES // 4


class _OffsetClock(server.SystemClock):
    def __init__(self, controls: Controls) -> None:
        self._controls = controls

    def wall_us(self) -> int:
        return super().wall_us() + self._controls.clock_offset_us


def _route_through(proxies: dict[str, str]) -> None:
    connect = TcpNetwork.connect

    async def by_proxy(self: TcpNetwork, peer_address: str, greeting: Greeting) -> LinkSender:
        return await connect(self, proxies[peer_address], greeting)

    TcpNetwork.connect = by_proxy  # type: ignore[method-assign]


def _delay_syncs(controls: Controls) -> None:
    sync = LogStore._sync

    def sync_slowly(self: LogStore) -> None:
        if delay_us := controls.sync_delay_us:
            time.sleep(delay_us / 1e6)
        sync(self)

    LogStore._sync = sync_slowly  # type: ignore[method-assign]


def _plant_crash_points(controls: Controls) -> None:
    def reach(point: CrashPoint | None) -> None:
        if point is not None and controls.crash_point is point:
            print(CRASHING, point, file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def surround(owner: object, name: str, before: CrashPoint | None, after: CrashPoint) -> None:
        function = getattr(owner, name)

        def surrounded(*arguments: Any) -> Any:
            reach(before)
            result = function(*arguments)
            reach(after)
            return result

        setattr(owner, name, surrounded)

    surround(LogStore, "_sync", CrashPoint.BEFORE_SYNC, CrashPoint.AFTER_SYNC)
    surround(WriteBack, "write", CrashPoint.BEFORE_APPLY, CrashPoint.AFTER_APPLY)
    surround(StateStore, "write", None, CrashPoint.BEFORE_FLUSH)
    surround(IncomingFiles, "_append", None, CrashPoint.MID_TRANSFER)
    surround(IncomingFiles, "install", CrashPoint.BEFORE_INSTALL, CrashPoint.AFTER_INSTALL)
    # The first of an install's two renames leaves the replica with no state at all.
    surround(checkpoints, "rename_durably", None, CrashPoint.MID_INSTALL)

    write = LogStore.write

    def write_log(self: LogStore, changes: Changes) -> None:
        is_trim = sum(value is None for value in changes.values()) >= _TRIM_ENTRIES
        reach(CrashPoint.BEFORE_TRIM if is_trim else None)
        write(self, changes)
        reach(CrashPoint.AFTER_TRIM if is_trim else None)

    LogStore.write = write_log  # type: ignore[method-assign,assignment]


def main(arguments: NodeArguments) -> None:
    controls = Controls(Path(arguments.controls))
    _route_through(arguments.proxies)
    _delay_syncs(controls)
    _plant_crash_points(controls)
    public, peer = (
        Address.parse(arguments.address, "address"),
        Address.parse(arguments.peer, "peer"),
    )
    config = server.ServerConfig(
        Path(arguments.data_dir),
        listen=public,
        peer_listen=peer,
        address=public,
        peer_address=peer,
        zone=arguments.name,
        join=tuple(Address.parse(each, "join") for each in arguments.join),
        supervised=True,
        tuning=Tuning(log_entries=LOG_ENTRIES),
        tls_dir=Path(arguments.tls_dir) if arguments.tls_dir else None,
    )
    try:
        server.run(config, _OffsetClock(controls))
    except RaftschedError as error:
        sys.exit(f"{REFUSING} {error.message}")


if __name__ == "__main__":
    main(json.decode(sys.argv[1], type=NodeArguments))
