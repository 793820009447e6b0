"""Workloads for raftsched alone, on a three-node cluster whose nodes they may kill.

Each is a function that takes a `Trial` (see `trial.py`) and yields named measurements.
"""
