"""WorkflowService."""
