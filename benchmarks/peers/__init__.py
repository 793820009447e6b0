"""The client and worker of each peer, and the servers that they need."""
