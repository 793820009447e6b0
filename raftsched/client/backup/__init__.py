"""Backups. `operations.py` takes and restores them; `files.py` reads and writes the files."""
