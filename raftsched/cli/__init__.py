"""The `raftctl` command. Each module with a noun's name holds that noun's commands."""

from raftsched.cli.root import main

__all__ = ["main"]
