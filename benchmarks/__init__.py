"""raftsched beside its peers and against its targets. `make bench` runs it."""
