"""What a gateway does when it gets more calls than it can serve."""
