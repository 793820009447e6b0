"""The settings and usage of tenants, queues and task types.

`operations.py` has the calls, `options.py` what can be set, and `records.py` what comes back.
"""
