"""Calculations about time, none of which reads a clock of its own.

backoff.py computes the delay before a retry. calendar.py says when a schedule ticks, using
rules.py, zones.py, wall_times.py and the cron parser in cron_*.py. cluster_time.py derives one time
from the nodes' clocks, and wheel.py is the timing wheel that holds near timers.
"""
