"""The comparison of durable functions, in raftsched, DBOS and Restate.

Each system is used from *app* processes, which both run functions and call them. That is how DBOS
is fastest, since a direct call needs no queue. `workloads.py` starts the apps and takes the
figures, and `apps.py` has what the apps share. The peers' apps are in `benchmarks/peers/`.
"""
