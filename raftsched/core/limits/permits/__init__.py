"""Limits that hold across partitions.

Each tenant has a *home* partition, which keeps a ledger of its limits. Another partition starts a
limited task only with a *permit* from there, which covers every limit on that task. The permit
counts against `max_running` until the partition reports that the task has ended, and against the
burst until it reports that the task has started.
"""
