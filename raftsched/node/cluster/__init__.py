"""Growing, shrinking and mending the cluster. See "Membership" in docs/architecture.md."""
