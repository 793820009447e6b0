"""How a leader enforces limits on running tasks, on start rates, and on tenants' quotas.

Start at lane_limiter.py. A limit spans partitions, so the tenant's home partition lends permits
(permit_lender.py) to the others (permit_borrower.py). key_limits.py handles limits for each key.
quotas.py checks submissions against the home partition's quota_ledger.py.
"""
