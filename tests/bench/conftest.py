from tests.cli.conftest import client, raftctl

__all__ = ["client", "raftctl"]
