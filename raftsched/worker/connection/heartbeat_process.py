"""A small child process that renews the worker's session while the worker's threads are stalled.

C code that holds the GIL stops every thread of a healthy worker. So the worker writes a byte, a
pulse, to this process whenever a node answers it. When the pulses stop, this process calls
Heartbeat for as long as the worker's process exists and is not stopped by a signal.

A worker that stops while a handler is stuck hands that attempt over to this process. It renews the
lease until the pipe closes, which shows that the handler is gone, and then sends the report.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from raftsched.errors import Unavailable

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from raftsched.v1.worker_service_pb2 import WorkRequest

# With a lease shorter than this, gRPC is imported up front: a stall would leave no time for it.
_SHORT_LEASE_S = 4.0
_LONGEST_CALL_S = 2.0
_POLL_S = 0.1
_HANDOVER = b"!"  # followed by a WorkRequest in hexadecimal, and a newline


@dataclasses.dataclass(frozen=True)
class HeartbeatSettings:
    worker_pid: int
    endpoints: list[str]
    tenants: list[str]
    settings: dict[str, Any]
    session_id: str
    lease_s: float


class HeartbeatProcess:
    """The worker's handle on the heartbeat process. It restarts that process if it dies."""

    def __init__(self, config: HeartbeatSettings) -> None:
        self._config = config
        self._is_handed_over = False
        self._lock = threading.RLock()  # so that no pulse lands in the middle of a handover
        self._spawn()

    def pulse(self) -> None:
        """Say that the worker is renewing its session by itself."""
        with self._lock:
            if self._is_handed_over:
                return
            try:
                os.write(self._pulses, b".")
            except BlockingIOError:
                pass  # The pipe is full of unread pulses.
            except BrokenPipeError:
                self.close()
                self._spawn()

    def hand_over(self, stuck: WorkRequest, is_running: Callable[[], bool]) -> int:
        """Hand over the attempts of stuck handlers, and return the heartbeat process's id.

        The heartbeat process sends their updates while they run here, and then their reports.
        """
        with self._lock:
            self.pulse()  # This restarts the process if it has died.
            self._is_handed_over = True
        os.set_blocking(self._pulses, True)
        with open(self._pulses, "wb", closefd=False) as pipe:
            pipe.write(_HANDOVER + stuck.SerializeToString().hex().encode() + b"\n")

        def close_when_they_return() -> None:
            while is_running():
                time.sleep(_POLL_S)
            os.close(self._pulses)
            self._process.wait()

        threading.Thread(target=close_when_they_return, name="raftsched-stuck", daemon=True).start()
        return self._process.pid

    def close(self) -> None:
        if not self._is_handed_over:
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
        # The configuration holds the token, which a command line would show to everyone.
        os.write(self._pulses, json.dumps(dataclasses.asdict(self._config)).encode() + b"\n")
        os.close(far_end)
        os.set_blocking(self._pulses, False)


def _main() -> None:
    # A service manager signals every process, but a draining worker still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pulses = open(0, "rb", buffering=0)  # noqa: SIM115 (for the life of the process)
    config = HeartbeatSettings(**json.loads(pulses.readline()))
    if config.lease_s < _SHORT_LEASE_S:
        for module in ("psutil", "raftsched.v1.worker_service_pb2_grpc"):
            importlib.import_module(module)
    stall_s = config.lease_s / 3
    wait_s = None  # there is no session to keep before the first pulse
    while os.getppid() == config.worker_pid:
        if select.select([pulses], [], [], wait_s)[0]:
            if not (received := pulses.read(4096)):
                return
            if _HANDOVER in received:
                sys.exit(not _finish_handover(config, pulses, received.partition(_HANDOVER)[2]))
            wait_s = stall_s
        else:
            began_s = time.monotonic()
            renewed = _is_running(config.worker_pid) and _renew(config)
            period_s = config.lease_s / 4 if renewed else min(config.lease_s / 8, 1.0)
            wait_s = max(0.0, began_s + period_s - time.monotonic())


def _finish_handover(config: HeartbeatSettings, pulses: BinaryIO, line: bytes) -> bool:
    """Renew the leases of stuck attempts until their handlers are gone, and then report them.

    Returns whether the cluster answered the reports.
    """
    from raftsched.v1 import worker_service_pb2 as pb

    while not line.endswith(b"\n"):
        if not (more := pulses.read(65536)):
            return False
        line += more
    stuck = pb.WorkRequest.FromString(bytes.fromhex(line.decode()))
    heartbeat = pb.HeartbeatRequest(
        tenants=config.tenants, session_id=config.session_id, updates=stuck.updates
    )
    renew_at_s = 0.0
    # A process that the handler forked may keep the pipe open after the worker has died.
    while os.getppid() == config.worker_pid and not select.select([pulses], [], [], _POLL_S)[0]:
        if time.monotonic() >= renew_at_s and _call(config, "Heartbeat", heartbeat):
            renew_at_s = time.monotonic() + config.lease_s / 4
    reports = pb.CompleteTasksRequest(tenants=config.tenants, reports=stuck.reports)
    give_up_s = time.monotonic() + config.lease_s  # By then the leases have expired.
    while time.monotonic() < give_up_s:
        answer = _call(config, "CompleteTasks", reports)
        if answer and all(each.error.code != Unavailable.code for each in answer.receipts):
            return True
        time.sleep(_POLL_S)
    return False


def _is_running(pid: int) -> bool:
    import psutil

    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in halted
    return False


def _renew(config: HeartbeatSettings) -> bool:
    from raftsched.v1.worker_service_pb2 import HeartbeatRequest

    request = HeartbeatRequest(tenants=config.tenants, session_id=config.session_id)
    return _call(config, "Heartbeat", request) is not None


def _call(config: HeartbeatSettings, method: str, request: Message) -> Any:
    """Call the first endpoint. If that fails, move it to the back of the list and return None."""
    import grpc

    from raftsched.client.settings import Settings
    from raftsched.client.transport.channels import Credentials
    from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub

    credentials = Credentials(Settings(**config.settings))
    try:
        with credentials.channel(config.endpoints[0]) as channel:
            return getattr(WorkerServiceStub(channel), method)(
                request,
                timeout=min(config.lease_s / 4, _LONGEST_CALL_S),
                metadata=credentials.metadata(),
            )
    except grpc.RpcError:
        config.endpoints.append(config.endpoints.pop(0))
        return None


if __name__ == "__main__":
    _main()
