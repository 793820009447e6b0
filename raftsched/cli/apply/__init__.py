"""What `raftctl apply` reads from a file, and how it makes the cluster match."""
