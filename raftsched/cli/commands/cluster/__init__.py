"""`raftctl cluster`."""
