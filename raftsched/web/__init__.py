"""The dashboard. Its pages are made on the node, from calls of the public API."""

from raftsched.web.site import mount

__all__ = ["mount"]
