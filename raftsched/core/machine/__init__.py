"""The machinery that applies a partition's log entries, whichever feature they belong to.

Start at `partition.py`, which decodes an entry and applies its commands in one `Transaction`.
`requests.py` and `registry.py` define and find the commands, `segments.py` holds the indexes that
order tasks by time, and `write_back.py` is the cache in front of the store.
"""
