"""One node: its replicas, its links to the others, and its duties where it leads."""
