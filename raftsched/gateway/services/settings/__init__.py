"""QueueService, TypeService and TenantService."""
