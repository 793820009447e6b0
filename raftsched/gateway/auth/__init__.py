"""Who is calling, what they may do, and the audit log of what they did."""
