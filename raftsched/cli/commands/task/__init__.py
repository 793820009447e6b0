"""`raftctl task`."""
