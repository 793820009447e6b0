"""Keeps the node's settings cache up to date with the catalog, and saves it to disk.

Each node announces its copy's version. One that has a replica of the catalog reads from that, and
any node reads from a replica whose node has announced a later version.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from raftsched.concurrency import Wakeup
from raftsched.core.catalog.changes import ReadChanges, ReadRecords
from raftsched.core.catalog.cluster_map import CATALOG, NodeId
from raftsched.core.catalog.records import NO_VERSION, Reader, Version
from raftsched.core.machine.write_back import WriteBack
from raftsched.errors import RaftschedError, Unavailable
from raftsched.log import log
from raftsched.node.identity import Identity
from raftsched.node.messages import ReplicaRole
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas
from raftsched.storage.interface import StorageError

FETCH_S = 10
RETRY_S = 0.1
AFTER_DISK_FAILURE_S = 2


def _read_version(store: WriteBack) -> Version:
    return Reader(store, 0).version


class SettingsFollower:
    def __init__(
        self, host: Host, identity: Identity, replicas: Replicas, announce: Callable[[], None]
    ) -> None:
        self._host = host
        self._cache = host.settings
        self._identity = identity
        self._replicas = replicas
        self._announce = announce
        self._is_saved = True
        self._unsaved = Wakeup()

    def restore(self) -> None:
        try:
            saved = self._host.env.disk.read_settings()
        except StorageError:
            saved = b""
        if saved is not None and not self._cache.restore(saved, self._identity.cluster_id):
            log.warning("the saved settings are of no use; waiting for the catalog")

    async def follow(self) -> None:
        while True:
            before = self._cache.version
            if not (sources := self._sources()):
                await self._host.topology.changed.wait()
                continue
            for node, at_least in sources:
                with suppress(RaftschedError, TimeoutError):
                    async with asyncio.timeout(FETCH_S):
                        await self._fetch(node, at_least)
                    break
            if self._cache.version == before:
                await asyncio.sleep(RETRY_S)

    async def keep_saved(self) -> None:
        """Saves the cache in a task of its own, so that a slow or full disk delays no change."""
        while True:
            if self._is_saved:
                await self._unsaved.wait()
            self._is_saved = True
            try:
                content = self._cache.encode(self._identity.cluster_id)
                await self._host.env.disk.write_settings(content)
            except StorageError as error:
                log.error("cannot save the settings", cause=error.message)
                self._is_saved = False
                await asyncio.sleep(AFTER_DISK_FAILURE_S)

    def _sources(self) -> list[tuple[NodeId, Version]]:
        """The nodes with newer settings, newest first, each with the version to expect from it."""
        topology, ours = self._host.topology, self._cache.version
        if self._identity.cluster_map is None:
            return []
        sources = [
            (node, status.settings_version)
            for node, status in topology.statuses.items()
            if status.settings_version > ours
            and (replica := topology.replicas(CATALOG).get(node)) is not None
            and replica.role is not ReplicaRole.STOPPED
        ]
        # The first load does not come from a local follower, which may be far behind.
        group = self._replicas.groups.get(CATALOG)
        if group is not None and not group.is_restoring and (ours != NO_VERSION or group.duties):
            try:
                if (version := group.cached(_read_version)) > ours:
                    sources.insert(0, (topology.me, version))
            except StorageError as error:
                group.fail(error)
        return sorted(sources, key=lambda source: source[1], reverse=True)

    async def _fetch(self, node: NodeId, at_least: Version) -> None:
        """Reads the changes from a node. Pages differ in version, so all are applied together."""
        ask, through = self._host.calls.ask, self._cache.version
        records: dict[bytes, bytes | None] = {}
        delta = await ask(node, CATALOG, ReadChanges(through))
        if is_whole := delta is None:
            page = await ask(node, CATALOG, ReadRecords())
            through = page.version
            records.update(page.records)
            while not page.is_last:
                page = await ask(node, CATALOG, ReadRecords(max(page.records)))
                records.update(page.records)
            at_least = max(at_least, page.version)
            delta = await ask(node, CATALOG, ReadChanges(through))
        while delta is not None and delta.version >= at_least:
            records.update(delta.records)
            if delta.through == delta.version:
                self._take(delta.version, records, is_whole)
                return
            at_least = delta.version
            delta = await ask(node, CATALOG, ReadChanges(delta.through))
        raise Unavailable("the replica is behind its node's copy, or has moved on too far")

    def _take(self, version: Version, records: dict[bytes, bytes | None], is_whole: bool) -> None:
        if self._cache.update(version, records, is_whole):
            self._is_saved = False
            self._unsaved.notify()
        self._announce()
