"""The work of a partition's leader, beyond replicating its log.

Start at partition_leader.py. firing.py fires timers as they fall due, leasing/ gives tasks to
workers and expires their leases, limits/ enforces limits and quotas, schedules/ fires ticks, and
workflows/ drives dependencies. These modules decide what to do and when. They change stored state
only by committing commands, which raftsched/core applies on every replica.
"""
