"""Generates load through the public SDK and measures it, for `raftctl bench` and `make bench`.

Start at `workloads.py`. A workload drives a `Rig` (`rig.py`), which runs the client and the workers
in processes of their own.
"""
