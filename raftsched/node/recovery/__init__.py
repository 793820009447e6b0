"""A node's part in backups, restores, and recovering a group that has lost its majority.

service.py answers the requests. snapshots.py serves a backup, restorer.py loads one, and
coordinator.py runs `raftctl cluster recover`.
"""
