"""Converts Python values to and from their form on the wire.

`signature.py` converts a handler's arguments by their annotations, using `conversion.py`. The
others handle plain JSON, times and rates.
"""
