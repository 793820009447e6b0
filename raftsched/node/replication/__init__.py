"""This node's Raft replicas: their logs, checkpoints, members and repair."""
