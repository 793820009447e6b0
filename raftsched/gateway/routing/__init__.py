"""Helpers for calls that span partitions: they send each part to its leader and merge the answers.

`scatter.py` splits batches, `reading.py` reads and searches tasks, and `listing.py` merges pages.
`whole.py` keeps them exact while partitions split.
Finding a partition's leader is the job of the node's router.
"""
