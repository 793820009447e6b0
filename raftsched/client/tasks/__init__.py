"""Submitting, reading, changing and waiting for tasks."""
