"""Parsers of the files that people write: crontabs, task files in CSV or JSON Lines, and YAML.

None of them talks to the cluster.
"""
