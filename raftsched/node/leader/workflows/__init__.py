"""A leader's duties to dependencies, parents and workflows."""
