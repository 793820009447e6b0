"""Readers of the files that people write: crontabs, task files and YAML."""
