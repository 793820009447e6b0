"""`raftctl workflow`."""
