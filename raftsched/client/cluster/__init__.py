"""Client calls about the cluster itself.

`operations.py` forms and inspects it, and returns the records in `status.py`. `membership.py`
drains and removes nodes, and `recovery.py` recovers from the loss of a majority.
"""
