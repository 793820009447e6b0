"""The worker's connection to the cluster: tasks come in, and reports and heartbeats go out.

Start at `link.py`, which keeps one `Stream` (`stream.py`) open and reconnects when it breaks.
"""
