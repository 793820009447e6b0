"""Splits partitions while they serve. docs/internals/splits.md explains the design.

plans.py adds splits to the map, and splitter.py carries them out on each replica. ownership.py has
a partition that has split refuse what is no longer its own, and rerouting.py follows that refusal.
"""
