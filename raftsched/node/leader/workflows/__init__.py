"""A leader's background work for dependencies, parent tasks and workflows. Start at duties.py."""
