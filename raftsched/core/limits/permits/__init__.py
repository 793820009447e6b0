"""Concurrency and rate limits that hold across all partitions.

Each tenant has a *home* partition, which keeps a ledger of its limits. Any partition starts a
limited task only with a *permit* borrowed from there, which covers every limit on that task. The
permit counts against `max_running` until the partition reports that the task has ended, and against
the burst until it reports that the task has started.

`messages.py` has the protocol, and `accounting.py` the home's side of it.
"""
