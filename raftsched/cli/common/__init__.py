"""What several commands share: options, output and exit codes.

Start at `invocation.py`, which gives each command its settings and its client.
"""
