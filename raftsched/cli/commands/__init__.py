"""One module or folder for each of raftctl's commands."""
