"""Load through the public SDK, and its measurement, for `raftctl bench` and `make bench`."""
