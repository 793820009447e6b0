"""Bytes on disk: the key layout, the Raft logs, state stores and checkpoints."""
