"""The workloads that put raftsched alone to a test, on three nodes that they may kill."""
