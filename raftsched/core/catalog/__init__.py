"""The catalog's state machine: the cluster map, and small versioned records of several kinds.

A new kind of record is a module with its `Kind`, commands and queries, and their names in
`registry.py`.
"""
