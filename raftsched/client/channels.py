"""How clients and workers set up a gRPC channel."""

from raftsched import limits

CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    # gRPC's own backoff grows to minutes, long after a node has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1500),
    # A new channel gets a new connection, rather than sharing one that may be dead.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", limits.MAX_CALL_BYTES),
)
