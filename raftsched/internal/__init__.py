"""The gRPC API between nodes, generated from proto/ by `make generate`."""
