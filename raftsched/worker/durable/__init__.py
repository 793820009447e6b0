"""The handler's side of durable functions. docs/durable-functions.md is the manual.

`calls.py` has the methods that users call on the context: start there. Each builds one of the
operations in `steps.py` and `waits.py`, and `replay.py` performs it against the attempt's journal.
"""
