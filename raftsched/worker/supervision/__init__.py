"""The worker as an operating system process.

`signals.py` catches the stop signals, `supervisor.py` runs several worker processes,
`replacing.py` restarts a process whose handler is stuck, and `reloading.py` one whose code changed.
"""
