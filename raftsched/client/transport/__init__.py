"""How a client's calls reach a node, and are retried at another when that fails.

Start at `steps.py`, which explains the generators that all calls are written as. `failover.py`
retries them, `routes.py` finds their leaders, and `grpc_transport.py` sends them.
"""
