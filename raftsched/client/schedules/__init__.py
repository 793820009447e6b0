"""Schedules in the client.

`operations.py` has the calls, `new_schedule.py` what is sent, and `records.py` what comes back.
"""
