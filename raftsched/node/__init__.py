"""A server node: its Raft replicas, its links to other nodes, and its work as a leader.

Start at node.py, which wires the parts together. messages.py lists the requests between nodes.

leader/       what a partition's leader does: timers, leases and their expiry, schedules, limits
replication/  running this node's replicas: logs, checkpoints, membership and repair
cluster/      forming the cluster, placing replicas, and caching the catalog's settings
network/      links and calls between nodes
monitoring/   metrics, forecasts and alerts
recovery/     backups, restores, and groups that have lost their majority
"""
