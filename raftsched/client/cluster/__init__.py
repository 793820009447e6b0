"""The cluster's status, its members, and recovery from a lost majority."""
