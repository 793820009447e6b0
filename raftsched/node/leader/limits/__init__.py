"""How a leader enforces limits on running tasks, rates and tenants' quotas."""
