"""MonitorService: why a task waits, what it logged, recent activity and forecasts.

Start at `service.py`.
"""
