"""The public API of a node: it checks each call, and passes it to the right partition's leader.

Every node runs a gateway, so any node serves any call. A gateway holds no task state that a restart
would lose. Start at `gateway.py`, which builds the table of calls. A call passes through:

- `transport/`: the gRPC and HTTP servers.
- `auth/`: authentication, access rules and the audit log.
- `overload/`: admission control, which refuses calls that the node has no room for.
- `services/`: the code of each call.
- `routing/`: splitting a call among partitions, and merging their answers.
- `dispatch/`: choosing a worker for each ready task, and serving the workers' streams.
"""
