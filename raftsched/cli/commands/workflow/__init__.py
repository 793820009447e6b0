"""`raftctl workflow`. Start at `command.py`."""
