"""Takes a backup while a node dies, and restores it into a second cluster that is killed too."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from jepsen.history import Restored
from jepsen.nemeses.nemesis import Injection, Nemesis, Target
from jepsen.recorder import now_us
from jepsen.rig.cluster import client_of
from jepsen.workloads.functions import read_journals
from raftsched.client.backup.files import Backup
from raftsched.client.clients import Client
from raftsched.client.transport.channels import Credentials
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.errors import Unavailable
from raftsched.limits import DEFAULT_TENANT
from raftsched.local_cluster import LocalCluster
from raftsched.v1.worker_service_pb2 import LeasedTask, LeaseTasksRequest, Worker

_BACKUP_PATIENCE_S = 3
_RESTORE_PATIENCE_S = 30
_PROBE = "probe"


def _back_up_and_restore(injection: Injection) -> None:
    with tempfile.TemporaryDirectory(prefix="raftsched-restore-") as scratch:
        directory, began_us = Path(scratch) / "backup", now_us()
        try:
            backup = _back_up(injection, directory)
        except Unavailable as error:  # Other faults may leave the cluster without a quorum.
            injection.detail = f"no backup: {error.message}"
            return
        nodes, restore_began_us = injection.random.choice([1, 3]), now_us()
        injection.detail += f"; restored into {nodes} nodes"
        with (
            _unformed(Path(scratch) / "nodes", nodes) as second,
            Client(second.endpoints, tenant=DEFAULT_TENANT, timeout=_RESTORE_PATIENCE_S) as client,
        ):
            killed_at = injection.random.randint(1, sum(group.blocks for group in backup.groups))

            def kill_all_once(blocks: int) -> None:
                if blocks == killed_at:
                    for node in second.nodes:
                        node.kill()
                    second.start_nodes()

            client.restore(directory, replicas=nodes, on_progress=kill_all_once)
            tasks = list(client.list())
            finished = tuple(task.id for task in tasks if task.state.finished)
            unfinished = tuple(task.id for task in tasks if not task.state.finished)
            journals = tuple(read_journals(client))
            client.submit(_PROBE, queue=_PROBE)
            token = _lease(client, [_PROBE])[0].fencing_token
            leased = tuple(task.id for task in _lease(client, sorted({t.queue for t in tasks})))
            if not client.verify_cluster().consistent:
                injection.cluster.recorder.incident("the replicas of a restored cluster differ")
    restored = Restored(began_us, restore_began_us, finished, unfinished, token, leased, journals)
    injection.cluster.recorder.record(restored)
    injection.evidence = f"{len(tasks)} tasks were restored"


@contextmanager
def _unformed(directory: Path, nodes: int) -> Iterator[LocalCluster]:
    """Nodes in no cluster yet, so that the restore can give it the backup's slots."""
    cluster = LocalCluster(directory, nodes)
    try:
        cluster.start_nodes()
        yield cluster
    finally:
        cluster.stop()


def _back_up(injection: Injection, directory: Path) -> Backup:
    victim = injection.any_node()
    injection.detail = f"{victim.name} killed"
    try:
        with client_of(injection.cluster.nodes, _BACKUP_PATIENCE_S) as client:
            return client.back_up(directory, on_progress=lambda _: victim.kill())
    finally:
        injection.cluster.start([victim])


def _lease(client: Client, queues: list[str]) -> list[LeasedTask]:
    request = LeaseTasksRequest(worker=Worker(queues=queues), max_tasks=1000)
    endpoint = client.settings.endpoints[0]
    with closing(GrpcTransport(endpoint, Credentials(client.settings))) as transport:
        leased = transport.send("/raftsched.v1.WorkerService/LeaseTasks", request, 60).result()
    return list(leased.tasks)


NEMESES = [Nemesis("restore", Target.NODES, _back_up_and_restore)]
