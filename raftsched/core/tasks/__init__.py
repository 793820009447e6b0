"""Tasks in a partition's state machine: what is stored, and each change of state."""
