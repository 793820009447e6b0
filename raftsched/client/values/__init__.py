"""Python values to and from their form on the wire."""
