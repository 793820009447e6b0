"""The real cluster under test: its processes, the proxies between them, and their disks.

Start at `cluster.py`. `node_main.py` and `worker_main.py` are what the child processes run.
"""
