"""`raftctl schedule`. Start at `command.py`; `importing.py` has the import of crontabs."""
