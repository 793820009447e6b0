"""The client SDK. Its public names are exported by the `raftsched` package."""
