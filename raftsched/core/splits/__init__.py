"""Divides a partition's state in two. docs/internals/splits.md explains the design.

`commands.py` has the log entry that ends the undivided history. `division.py` copies the state into
two halves: `rows.py` says where each row belongs, and `half.py` adds up each half's counters.
"""
