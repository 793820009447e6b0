"""Keeps a node responsive when it gets more calls than it can serve.

Start at `admission.py`, which bounds the calls under way. The other modules deal with what piles up
inside gRPC: calls that it has not handed over, and answers that a client has not read.
"""
