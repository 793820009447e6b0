"""A node's part in a backup, a restore, and the recovery of a group that has lost its majority."""
