"""Workflows in the client.

`operations.py` has the calls, `new_workflow.py` what is sent, and `records.py` what comes back.
"""
