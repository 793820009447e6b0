"""A replicated task scheduler that is its own database."""
