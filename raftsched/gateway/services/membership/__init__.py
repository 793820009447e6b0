"""MembershipService: removing nodes and moving replicas."""
