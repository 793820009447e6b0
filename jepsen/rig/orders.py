"""What the harness tells the processes that it starts, and what it looks for in their logs."""

from msgspec import Struct

# Short logs make trims and checkpoints a matter of seconds.
LOG_ENTRIES = 128
LEASE_S = 2.0
DIRECTORY_VARIABLE = "JEPSEN_DIRECTORY"

SERVING = " serving "
CRASHING = "crashing at"
REFUSING = "refusing to run:"


class NodeOrders(Struct):
    name: str
    data_dir: str
    controls: str
    address: str
    peer: str
    join: list[str]
    proxies: dict[str, str]  # Where to connect, for each peer address.
    tls_dir: str | None = None


class WorkerOrders(Struct):
    name: str
    apps: list[str]  # as MODULE:ATTRIBUTE
    concurrency: int
