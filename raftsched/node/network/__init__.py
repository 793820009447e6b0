"""The connections between nodes, and the calls that travel over them.

From the top down: router.py finds a group's leader, calls.py matches requests with answers,
peers.py keeps a link to each node, and tcp.py carries the bytes.
"""
