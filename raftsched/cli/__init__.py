"""The `raftctl` command, which is built on click and the Python SDK.

Start at `root.py`, which lists the commands.

- `commands/`: a module or folder for each command.
- `common/`: the options, output and exit codes that commands share.
- `apply/`: makes the cluster match a file.
- `parsers/`: parsers of crontabs, task files and YAML.
"""

from raftsched.cli.root import main

__all__ = ["main"]
