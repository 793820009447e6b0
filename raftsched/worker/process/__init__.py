"""The worker as a process: its signals, its children, and its replacement."""
