"""How a leader offers ready tasks, leases them to workers, and expires their leases.

offers.py tells gateways what is ready, and grants.py commits the leases that they ask for.
sessions.py tracks heartbeats, and is where a lease expires or an attempt times out. attachment.py
reconciles a worker's leases when it reconnects.
"""
