"""How a leader offers ready tasks, leases them, and takes back leases that expire."""
