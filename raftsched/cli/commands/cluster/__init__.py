"""`raftctl cluster`. Start at `command.py`.

`raftctl node` and `raftctl partition` also use `moves.py` and `printers.py`.
"""
