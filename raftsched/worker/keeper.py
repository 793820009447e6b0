"""A small process that renews the session while the worker's own heartbeats are stalled.

C code that holds the GIL stops every thread of the worker, though the worker is well. The worker
writes a byte to the keeper whenever a node answers it. When the bytes stop, the keeper calls
Heartbeat for as long as the worker's process exists and is not stopped by a signal.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

# With a lease shorter than this, a stall leaves no time to import gRPC.
_SHORT_LEASE_S = 4.0
_LONGEST_CALL_S = 2.0


@dataclasses.dataclass(frozen=True)
class Orders:
    worker_pid: int
    endpoints: list[str]
    tenants: list[str]
    settings: dict[str, Any]
    session_id: str
    lease_s: float


class Keeper:
    """The worker's end."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._spawn()

    def pulse(self) -> None:
        """Say that the worker is renewing its session by itself."""
        try:
            os.write(self._pulses, b".")
        except BlockingIOError:
            pass  # it has plenty to read
        except BrokenPipeError:
            self.close()
            self._spawn()

    def close(self) -> None:
        os.close(self._pulses)
        self._process.kill()
        self._process.wait()

    def _spawn(self) -> None:
        far_end, self._pulses = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=far_end,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        # The orders hold the token, which a command line would show to everyone.
        os.write(self._pulses, json.dumps(dataclasses.asdict(self._orders)).encode() + b"\n")
        os.close(far_end)
        os.set_blocking(self._pulses, False)


def _keep() -> None:
    # A service manager signals every process, and a draining worker still needs its keeper.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pulses = open(0, "rb", buffering=0)  # noqa: SIM115 (for the life of the process)
    orders = Orders(**json.loads(pulses.readline()))
    if orders.lease_s < _SHORT_LEASE_S:
        for module in ("psutil", "raftsched.v1.worker_service_pb2_grpc"):
            importlib.import_module(module)
    stall_s = orders.lease_s / 3
    wait_s = None  # there is no session to keep before the first pulse
    while os.getppid() == orders.worker_pid:
        if select.select([pulses], [], [], wait_s)[0]:
            if not pulses.read(4096):
                return
            wait_s = stall_s
        else:
            began_s = time.monotonic()
            renewed = _is_running(orders.worker_pid) and _renew(orders)
            period_s = orders.lease_s / 4 if renewed else min(orders.lease_s / 8, 1.0)
            wait_s = max(0.0, began_s + period_s - time.monotonic())


def _is_running(pid: int) -> bool:
    import psutil

    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in halted
    return False


def _renew(orders: Orders) -> bool:
    """Call the first endpoint. One that fails goes to the back."""
    import grpc

    from raftsched.client.channels import Credentials
    from raftsched.client.settings import Settings
    from raftsched.v1.worker_service_pb2 import HeartbeatRequest
    from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub

    credentials = Credentials(Settings(**orders.settings))
    try:
        with credentials.channel(orders.endpoints[0]) as channel:
            WorkerServiceStub(channel).Heartbeat(
                HeartbeatRequest(tenants=orders.tenants, session_id=orders.session_id),
                timeout=min(orders.lease_s / 4, _LONGEST_CALL_S),
                metadata=credentials.metadata(),
            )
    except grpc.RpcError:
        orders.endpoints.append(orders.endpoints.pop(0))
        return False
    return True


if __name__ == "__main__":
    _keep()
