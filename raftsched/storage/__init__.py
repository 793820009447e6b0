"""A node's data on disk: the Raft logs, each replica's state, and checkpoints.

Start at interface.py, which says what a node needs from a disk. data_directory.py and rocks.py
provide that on RocksDB, and memory.py for simulations. keys.py lists every key of a state store.
"""
