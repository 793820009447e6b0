"""`raftctl` for the writer of samples: it runs in the past, and can leave work half done."""

import os
import time

from raftsched import server
from raftsched.cli import main
from raftsched.node.leader.workflows.dependency_relay import DependencyRelay
from raftsched.node.leader.workflows.duties import WorkflowDuties


class PastClock(server.SystemClock):
    def wall_us(self):
        return time.time_ns() // 1000 - int(os.environ["CLOCK_BEHIND_US"])


if __name__ == "__main__":
    server.SystemClock = PastClock
    if os.environ.get("LEAVE_PENDING_WORK"):
        WorkflowDuties.work = lambda duties: [duties._openings.run()]
        DependencyRelay.note = lambda relay, index: None
    main()
