"""A module or folder for each of raftctl's commands. In a folder, start at `command.py`.

The docstring of a click command is its --help text. Slow imports stand inside functions, so that
raftctl starts quickly.
"""
