"""The settings and usage of tenants, queues and task types."""
