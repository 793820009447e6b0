"""The client SDK, whose public names the `raftsched` package exports.

Start at `clients.py`, which builds `Client` and `AsyncClient` from the calls of each noun:
`tasks/`, `schedules/`, `workflows/`, `tenancy/`, `monitoring/`, `cluster/`, `backup/` and
`access.py`. `transport/` gets a call to a node, and `values/` converts Python values for the wire.
"""
