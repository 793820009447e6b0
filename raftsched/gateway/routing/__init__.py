"""Calls that span partitions: sending each part to its leader, and merging the answers."""
