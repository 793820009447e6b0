"""The node's gRPC and HTTP servers, which pass calls to the gateway's table of methods.

Start at `grpc_server.py`. `connect/` serves the same calls on the HTTP port. `raftsched/server.py`
binds the ports and starts both servers.
"""
