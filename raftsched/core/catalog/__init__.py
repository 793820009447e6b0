"""The catalog: the one Raft group that holds what the whole cluster shares.

That is the cluster map, and small versioned records such as settings, tokens and alerts. Start at
`records.py`, which has the base classes, and `machine.py`, which applies the log. To add a kind of
record, write a module with its `RecordKind`, commands and queries.
"""
