"""Generated from proto/raftsched/internal/v1."""
