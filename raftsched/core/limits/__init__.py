"""The rules that decide how many tasks may start or be stored, and whose go first.

permits/        concurrency and rate limits that span partitions
keyed/          limits for each task key, which one partition enforces alone
fairness.py     weighted turns between tenants, queues and task types
quota_costs.py  what a write counts against its tenant's quotas
usage.py        what tenants have used and now store
"""
