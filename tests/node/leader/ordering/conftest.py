from tests.cli.conftest import raftctl as unconnected_raftctl  # noqa: F401
from tests.node.leader.schedules.conftest import app, client, cluster  # noqa: F401
from tests.node.leader.schedules.test_commands import raftctl  # noqa: F401
