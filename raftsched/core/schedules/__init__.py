"""Recurring schedules in a partition's state machine.

Nothing here works out a tick, since that reads time-zone data: the leader does, and names the
revision of the schedule that it planned on. A plan for any other revision is not applied.
"""
