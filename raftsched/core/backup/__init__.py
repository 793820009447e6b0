"""Reading a group's state for a backup, restoring it, and going on after history was lost."""
