"""`raftctl dev`: runs a local cluster for development, with a process for each node."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from raftsched import limits
from raftsched.addresses import DEFAULT_PORT
from raftsched.errors import FailedPrecondition


@click.command()
@click.option("--nodes", type=click.IntRange(1, 9), default=3, show_default=True)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".raftsched",
    show_default=True,
    help="Holds each node's data and log. A later run goes on from it, and may add nodes.",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65_400),
    default=DEFAULT_PORT,
    show_default=True,
    help="The first node's. The others follow ten apart.",
)
@click.option("--partitions", type=click.IntRange(1, limits.MAX_PARTITIONS), metavar="N")
def dev(nodes: int, data_dir: Path, port: int, partitions: int | None) -> None:
    """Run a durable local cluster in the foreground, until Ctrl-C."""
    from raftsched.local_cluster import LocalCluster

    founded = any(data_dir.glob("node*/log"))
    if founded and (existing := len(list(data_dir.glob("node*/state")))) > nodes:
        raise FailedPrecondition(
            f"{data_dir} holds a cluster; use --nodes {existing} or more, or another --data-dir"
        )
    cluster = LocalCluster(data_dir, nodes, port=port, partitions=partitions)
    cluster.check_ports("--port")
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), cluster:
        for node in cluster.nodes:
            assert node.process is not None
            click.echo(f"{node.address}  pid {node.process.pid}  log {node.log_path}", err=True)
        click.echo(f"The dashboard is at {cluster.nodes[0].dashboard_url}", err=True)
        click.echo("The cluster is ready. Ctrl-C stops it, and keeps its data.", err=True)
        click.echo(f"export RAFTSCHED_ENDPOINTS={cluster.endpoints}")
        running = cluster.nodes
        while running:
            time.sleep(0.2)
            for node in (each for each in running if not each.is_running):
                click.echo(f"The node at {node.address} has ended; see {node.log_path}", err=True)
            running = [node for node in running if node.is_running]
        raise FailedPrecondition("every node has ended")
