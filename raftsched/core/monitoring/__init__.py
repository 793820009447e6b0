"""What a partition records and reports for metrics, alerts, the forecast and task logs.

`activity.py` and `forecast_counters.py` count, `logs.py` stores what handlers print, and
`queries.py` and `queue_scans.py` read the results.
"""
