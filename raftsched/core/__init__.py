"""The state machines that Raft replicates: what is stored, and how each log command changes it.

Given the same log, every replica must write the same bytes. So nothing here reads a clock or a
random source, and a user's mistake is returned as a `Refusal` instead of being raised.

    machine/      applies a log entry; start at `partition.py`
    tasks/        submitting, leasing, retrying and finishing tasks
    schedules/    recurring schedules and the tasks that they create
    workflows/    dependencies, workflows, sharded tasks and broadcasts
    limits/       concurrency and rate limits, quotas and fair sharing
    catalog/      the cluster-wide group: members, settings, tokens and alerts
    monitoring/   counters, task logs and the queries that read them
    backup/       restoring a backup, and carrying on after history was lost
"""
