"""TaskService and DeadLetterService."""
