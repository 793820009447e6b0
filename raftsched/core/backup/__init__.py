"""Backups and restores, and what a group does after it has lost the end of its history.

`blocks.py` is the format of a backup, and `restore.py` loads one. `after_loss.py` and
`lost_history.py` keep fencing tokens and at-most-once tasks safe after a restore or a recovery.
"""
