"""The `Node` class, which wires a node's parts together, sends heartbeats and routes requests."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw, msgpack, structs

from raftsched.concurrency import Tasks
from raftsched.core.catalog.changes import ReadChanges, ReadRecords
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.catalog.records import Reader
from raftsched.core.machine.requests import Mark
from raftsched.core.tasks import queries
from raftsched.errors import RaftschedError, Unavailable
from raftsched.log import log
from raftsched.node import messages
from raftsched.node.cluster.catalog_calls import CatalogCalls
from raftsched.node.cluster.catalog_leader import CatalogLeader
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.cluster.formation import Formation
from raftsched.node.cluster.readiness import Readiness
from raftsched.node.cluster.settings_cache import SettingsCache
from raftsched.node.cluster.settings_follower import SettingsFollower
from raftsched.node.cluster.statuses import StatusExchange
from raftsched.node.cluster.topology import Topology
from raftsched.node.environment import Environment
from raftsched.node.identity import load_identity, node_of
from raftsched.node.leader.leasing.messages import Heartbeats, Introduce, Pushed
from raftsched.node.leader.leasing.rooms import Rooms
from raftsched.node.leader.leasing.roster import Roster
from raftsched.node.leader.partition_leader import PartitionLeader
from raftsched.node.messages import PeerCall, PeerMessage, PeerReply, PeerStatus, RaftMessage
from raftsched.node.monitoring.disk_watch import DiskWatch
from raftsched.node.monitoring.live_attempts import LiveAttempts
from raftsched.node.monitoring.meters import Meters
from raftsched.node.monitoring.quorum_watch import QuorumWatch
from raftsched.node.monitoring.slowness import Slowness
from raftsched.node.network.calls import Calls
from raftsched.node.network.peers import Peers
from raftsched.node.network.pushes import Pushes
from raftsched.node.network.router import Router, group_name
from raftsched.node.recovery.coordinator import Coordinator
from raftsched.node.recovery.messages import RecoveryRequest
from raftsched.node.recovery.service import RecoveryHandler
from raftsched.node.replication.group_reconciler import GroupReconciler
from raftsched.node.replication.host import Host
from raftsched.node.replication.old_copy_check import OldCopyCheck
from raftsched.node.replication.replicas import Replicas
from raftsched.node.replication.rounds import Rounds
from raftsched.node.replication.scrubber import Scrubber
from raftsched.node.splits.ownership import require_own
from raftsched.node.ticker import Ticker
from raftsched.storage.interface import StorageError
from raftsched.timing.cluster_time import JumpDetector

UPKEEP_S = 0.25
AFTER_DISK_FAILURE_S = 2
HAND_OVER_S = 2


class Node:
    """Needs a running event loop. `on_crash` gets the errors that must end the process."""

    def __init__(self, env: Environment, on_crash: Callable[[Exception], None]) -> None:
        self.env = env
        self.tasks = Tasks(on_crash)
        self.identity = identity = load_identity(env.disk, env.random, env.formats)
        self.peers = peers = Peers(env, identity, self.tasks)
        self.calls = Calls(identity.node, env.random.getrandbits(60), peers, self.serve, self.tasks)
        self.topology = Topology(identity, peers)
        self.statuses = StatusExchange(env, peers, self.topology)
        self.router = Router(self.topology, self.calls)
        self.settings = SettingsCache()
        jumps = JumpDetector(env.clock)
        self.pushes = Pushes(identity.node, peers)
        roster = Roster(env.clock)
        self.host = Host(
            env,
            peers,
            self.calls,
            self.pushes,
            self.topology,
            jumps,
            self.settings,
            Meters(env.clock),
            Rounds(peers),
            Ticker(peers.clocks, roster.tick),
            roster,
            Rooms(roster, DispatchPolicy(self.settings)),
        )
        self.live = LiveAttempts()
        self.catalog = CatalogCalls(self.host, self.router)
        self.replicas = Replicas(self.host, identity, self.router, self._announce)
        self.formation = Formation(self.host, identity, self.replicas)
        self._follower = SettingsFollower(self.host, identity, self.replicas, self._announce)
        self.list_workers: Callable[[messages.GetWorkers], list[bytes]] = lambda _: []
        self._readiness = Readiness(identity, self.topology, gateway_only=env.gateway_only)
        self.recovery = Coordinator(self.host)
        self._recovery_service = RecoveryHandler(self.host, self.replicas)
        self._disk_watch = DiskWatch(env)
        self._old_copy_check = OldCopyCheck(self.host, identity, self.replicas)
        self._slowness = Slowness(self.host, identity, self.replicas)
        self._scrubber = Scrubber(self.host, self.replicas)
        self._on_crash = on_crash
        self._is_leaving = False
        self.on_removal: Callable[[], object] = lambda: None
        peers.on_message, peers.on_break = self._on_message, self._on_break
        peers.on_removal, peers.on_duplicate = self._retire, self._stop_as_duplicate

    def start(self) -> None:
        if self.identity.is_removed:
            return
        self._follower.restore()
        self.replicas.open()
        self._announce()
        for address in self.env.join:
            self.peers.dial(address)
        self.tasks.spawn(self._beat())
        self.tasks.spawn(self.host.ticker.run())
        self.tasks.spawn(self._keep_up())
        self.tasks.spawn(self._disk_watch.run())
        self.tasks.spawn(self._scrubber.scrub())
        self.tasks.spawn(self._scrubber.replace_damaged())
        self.tasks.spawn(self._follower.follow())
        self.tasks.spawn(self._follower.keep_saved())
        self.tasks.spawn(QuorumWatch(self.host, self.replicas.groups).run())

    async def hand_over(self) -> None:
        """Before a planned stop: pass on each leadership that another replica can take."""
        self._is_leaving = True
        self._announce()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + HAND_OVER_S
        while loop.time() < deadline:
            leaders = [group.duties for group in self.replicas.groups.values()]
            moving = [each.step_aside() for each in leaders if isinstance(each, GroupReconciler)]
            if not any(moving):
                return
            await self.topology.changed.wait(0.02)

    async def settings_loaded(self, deadline: float) -> None:
        """Like `settings.loaded`, but a node that is in no cluster says so at once."""
        if self.topology.map:
            await self.settings.loaded(deadline)

    def close(self) -> None:
        self.tasks.cancel()
        self.replicas.close()

    async def serve(
        self, caller: NodeId, group_id: int, request: object, is_checked: bool = False
    ) -> object:
        """Passes a request from a peer or this node's gateway to the part that answers it."""
        match request:
            case messages.GetMap():
                return self.identity.cluster_map
            case messages.FoundCluster():
                return await self.formation.adopt(request.proposed)
            case messages.GetWorkers():
                return self.list_workers(request)
            case messages.GetActivity(tenant):
                return self.host.meters.activity_of(tenant)
            case messages.GetLive(leases):
                return self.live.find(leases)
        if not self.peers.in_our_cluster(caller):
            raise Unavailable("the nodes are not in one cluster yet")
        if isinstance(request, Introduce):
            return self.host.roster.introduce(caller, request.streams)
        if not is_checked and (addressed := self.replicas.groups.get(group_id)) is not None:
            require_own(group_id, addressed.last_split, request)
        if isinstance(request, messages.AsOfSplit):
            answer = await self.serve(caller, group_id, request.request, is_checked=True)
            return Raw(msgpack.encode(answer))
        if isinstance(request, RecoveryRequest):
            return await self._recovery_service.serve(group_id, request)
        group = self.replicas.running(group_id)
        if isinstance(request, messages.PutChunk):
            if not request.number:
                self.replicas.children.before_checkpoint(group)
            await self.replicas.compactions[group_id].receive(request)
            return None
        try:
            match request, group.duties:
                case _ if group.is_restoring and not isinstance(
                    request, Mark | messages.PreferLeader
                ):
                    raise Unavailable(f"{group_name(group_id)} is being restored", "RESTORING")
                case messages.ReadStale(query), _:
                    answer = queries.answer(group.store, query, self.env.clock.wall_us())
                    return Raw(msgpack.encode(answer))
                case messages.GetDigest(number), _:
                    return await self.replicas.digests[group_id].digest(number)
                case ReadChanges() | ReadRecords() as reading, _:
                    return reading.answer(Reader(group.store, self.env.clock.wall_us()))
                case Mark() as mark, GroupReconciler() as leader:
                    await leader.proposals.commit(mark)
                    return None
                case messages.PreferLeader(node), GroupReconciler() as leader:
                    return leader.prefer(node)
                case _, CatalogLeader() as leader if isinstance(request, messages.CatalogRequest):
                    return await leader.serve(request)
                case _, PartitionLeader() as leader if isinstance(request, messages.LeaderRequest):
                    return await leader.serve(caller, request)
        except StorageError as error:
            group.fail(error)
        raise Unavailable(f"this node does not lead {group_name(group_id)}", "NO_LEADER")

    def _retire(self) -> None:
        """The cluster has removed this node. It does nothing more, and deletes nothing."""
        log.warning("removed from the cluster; stopping")
        self.identity.is_removed = True
        with suppress(StorageError):  # If this is not saved, peers refuse the node again.
            self.identity.save(self.env.disk)
        self.close()
        self._announce()
        self.on_removal()

    def _stop_as_duplicate(self, cause: RaftschedError) -> None:
        """Stops this process, because the same node is already running elsewhere."""
        self.close()
        self._on_crash(cause)

    def _on_message(self, sender: NodeId, message: PeerMessage) -> None:
        match message:
            case RaftMessage():
                group = self.replicas.groups.get(message.group)
                if (
                    group
                    and node_of(message.sender) == sender
                    and self.peers.in_our_cluster(sender)
                    and self._old_copy_check.admits(sender)
                ):
                    group.receive(message)
            case PeerCall():
                self.calls.on_call(sender, message)
            case PeerReply():
                self.calls.on_reply(sender, message)
            case Pushed():
                self.pushes.receive(message)
            case Heartbeats() if self.peers.in_our_cluster(sender):
                self.host.roster.hear(message.sessions)
            case PeerStatus():
                self._on_status(sender, message)

    def _on_status(self, sender: NodeId, status: PeerStatus) -> None:
        self.statuses.complete(sender, status)
        self.topology.update(sender, status)
        self.host.status_heard_us[sender] = self.env.clock.monotonic_us()
        had_heard = self._old_copy_check.has_heard(sender)
        self._old_copy_check.hear(sender, status)
        if not had_heard and self._old_copy_check.has_heard(sender):
            self._announce(to=sender)  # The peer waits for this before it takes our Raft messages.
        is_member = self.peers.in_our_cluster(sender)
        if is_member and status.heard:
            self.host.roster.hear(status.heard)
        # A new node that was pointed at two clusters must not introduce them.
        if is_member or not self.identity.cluster_id:
            self.peers.dial_all(status.peer_addresses)

    def _on_break(self, node: NodeId) -> None:
        self.calls.give_up_on(node)
        for group in list(self.replicas.groups.values()):
            group.suspect(node)

    async def _beat(self) -> None:
        loop, heartbeat_s = asyncio.get_running_loop(), self.env.tuning.timeouts.heartbeat_s
        was_stalled = False
        while True:
            slept_at = loop.time()
            await asyncio.sleep(heartbeat_s)
            lag_us = max(round((loop.time() - slept_at - heartbeat_s) * 1e6), 0)
            self.host.meters.loop_lag.observe(lag_us)
            self._slowness.beat(lag_us)
            self._old_copy_check.beat()
            self.replicas.beat()
            # After a stall of our own, peers only seem silent: their frames are yet to be read.
            was_stalled = not was_stalled and loop.time() - slept_at > 3 * heartbeat_s
            if not was_stalled:
                self._give_up_on_silent_peers()
            # The groups' rounds come next, so the status shares a frame with their heartbeats.
            self._announce(is_routine=True)

    def _give_up_on_silent_peers(self) -> None:
        self.peers.drop_silent_links()
        for node in self.peers.forget_departed():
            self.statuses.forget(node)
            self.host.status_heard_us.pop(node, None)
            self._old_copy_check.forget(node)
        for node in self.peers.known:
            if not self.peers.is_reachable(node):
                self.calls.give_up_on(node)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_S)
            try:
                await self.formation.refresh()
                if self.identity.cluster_map is not None and not self.env.gateway_only:
                    await self.replicas.repair()
            except StorageError as error:
                log.critical("cannot use the data directory", cause=error.message)
                await asyncio.sleep(AFTER_DISK_FAILURE_S)

    def _announce(self, to: NodeId | None = None, *, is_routine: bool = False) -> None:
        """Sends this node's status, with its replicas and alarms, to its peers or to one."""
        peers, topology = self.peers, self.topology
        reached = [peer for node, peer in peers.known.items() if peers.is_reachable(node)]
        clocks_ahead_us = topology.clocks_ahead_us()
        status = PeerStatus(
            self.formation.map_version,
            self.replicas.statuses(),
            [peer.greeting.peer_address for peer in reached],
            clocks_ahead_us,
            topology.is_clock_skewed(clocks_ahead_us),
            self.host.jumps.has_jumped(),
            self._is_leaving,
            [f"{group_name(group)}: {error}" for group, error in self.replicas.failures.items()],
            self.settings.version,
            self.settings.is_loaded and not self._is_leaving and self._readiness.is_ready(),
        )
        status.disk_nearly_full = self._disk_watch.is_nearly_full
        if status.disk_nearly_full:
            status.alarms.append("disk is nearly full, so its partitions refuse new work")
        status.slowness, status.delays = self._slowness.cause, self._slowness.delays
        status.is_disk_in_doubt = self._slowness.is_disk_in_doubt
        if (cluster_map := self.identity.cluster_map) is not None:
            status.partitions = len(cluster_map.partitions)
        status.loads = self.replicas.beats.loads.rows
        status.room = dict(self.host.rooms.own)
        status.sent_us = self.env.clock.monotonic_us()
        if status.slowness:
            status.alarms.append(f"{status.slowness}, so it hands over its leaderships")
        status.alarms += filter(None, [self.replicas.splitter.alarm])
        status.alarms += filter(None, [self._old_copy_check.alarm, *peers.copy_alarms()])
        status.alarms += self.replicas.beats.alarms()
        for zone in sorted(self.host.missing_zones):
            status.alarms.append(f"tzdata has no zone {zone}, so those schedules wait; update it")
        if (certificate := self.env.certificate) is not None:
            status.certificate_expires_us = certificate.expires_us
            status.alarms += filter(None, [certificate.alarm])
        before = topology.statuses.get(topology.me, status)
        if (before.clock_skewed, before.clock_jumped) != (status.clock_skewed, status.clock_jumped):
            log.warning("clock alarm", skewed=status.clock_skewed, jumped=status.clock_jumped)
        self.statuses.note_own(status, is_routine=is_routine or to is not None)
        for node in filter(self.statuses.is_due, peers.known) if to is None else [to]:
            self.statuses.send(node, self._addressed(status, node))

    def _addressed(self, status: PeerStatus, node: NodeId) -> PeerStatus:
        """The status, with the parts that are for that node alone."""
        theirs, duplicate = self.topology.statuses.get(node), self.peers.duplicate_address_of(node)
        ahead_us = status.clocks_ahead_us.get(node)
        return structs.replace(
            status,
            peer_addresses=[*status.peer_addresses, duplicate]
            if duplicate
            else status.peer_addresses,
            clocks_ahead_us={} if ahead_us is None else {node: ahead_us},
            watermarks=self._old_copy_check.watermarks_for(node),
            your_watermarks=self._old_copy_check.memory_of(node),
            echo_us=theirs.sent_us if theirs else None,
        )
