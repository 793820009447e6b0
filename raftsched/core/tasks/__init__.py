"""Tasks in a partition's state machine: what is stored, and every change of state.

Start with `records.py` (a stored task) and `lifecycle.py` (the moves between states). The log
commands in `commands.py` are applied by `submit.py`, `timers.py`, `leases.py` (grants, results,
lost leases and retries) and `operations.py` (cancel, pause, retry and so on).
"""
