"""The public gRPC API, generated from proto/ by `make generate`."""
