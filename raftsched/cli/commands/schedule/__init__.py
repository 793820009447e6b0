"""`raftctl schedule`."""
