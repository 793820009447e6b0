"""Puts raftsched under faults, records what happens, and checks the record against its promises.

`runner.py` does this with real processes (`rig/`), driven by `workloads/` and broken by `nemeses/`.
`simulator/` does it in one process on virtual time. Both record the events of `history.py`, which
`checkers/` judge.
"""
