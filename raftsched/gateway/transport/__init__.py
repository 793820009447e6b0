"""The node's gRPC and HTTP servers."""
