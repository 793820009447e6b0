"""A node's metrics, the forecast of coming load, and alerts.

meters.py counts activity and metrics.py exports it. forecast.py predicts the load. alerter.py
raises alerts by alert_rules.py, and notifier.py sends them to webhooks. disk_watch.py, slowness.py
and quorum_watch.py each watch for one fault.
"""
