"""Recurring schedules in a partition's state machine.

A *tick* is a time at which a schedule fires, and a *run* is the task that a tick creates. Start
with `records.py`, then `ticks.py` for firing and `writes.py` for what users change.

Nothing here computes tick times, since that reads time-zone data, which may differ between
replicas. The leader computes them and names the revision of the schedule that it used. A plan for
any other revision is not applied.
"""
