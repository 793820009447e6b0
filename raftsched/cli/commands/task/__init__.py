"""`raftctl task`. Start at `command.py`; `file_submission.py` has `submit -f`."""
