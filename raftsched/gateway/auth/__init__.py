"""Authentication, authorization and the audit log.

Start at `authorizer.py`, which wraps every call. `rules.py` is the table of who may call what.
"""
