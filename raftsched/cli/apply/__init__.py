"""The work behind `raftctl apply`: compares a file with the cluster, and makes the changes.

`settings.py`, `workflows.py`, `schedules.py` and `webhooks.py` each read their part of the file.
`reconciling.py` plans, prints and makes the changes. The command itself is `commands/apply.py`.
"""
