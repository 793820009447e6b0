"""The cluster under test: its processes, the proxies between them, and their disks."""
