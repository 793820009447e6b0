"""Several nodes as one service, for `raftctl serve --processes`.

layout.py gives each process its directory and ports, and supervisor.py runs the processes.
"""
