"""Benchmarks that compare raftsched with other task queues and with its own targets.

`make bench` runs them. Start at `suite.py`, which lists the workloads. `peers/` drives the other
queues, and `trials/` holds the long runs on raftsched alone. They build on `raftsched.bench`, the
part that ships as `raftctl bench`.
"""
