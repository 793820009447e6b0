"""Runs this node's Raft replicas: their logs, checkpoints, membership and repair.

Start at group.py, which connects one replica of raftsched/consensus to the disk, the network and
the state machine. proposals.py is how a leader commits a command, and replicas.py opens, stops and
rebuilds the node's groups.
"""
