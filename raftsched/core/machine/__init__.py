"""How a partition's log entries are applied: transactions, indexes and the write cache."""
