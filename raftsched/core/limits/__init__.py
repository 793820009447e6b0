"""What bounds tasks: cluster-wide permits, limits by key, quotas and fair shares."""
