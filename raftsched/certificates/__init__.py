"""X.509 certificates for nodes and operators.

`authority.py` issues them, `bundle.py` loads and verifies them, and `files.py` reads and writes
PEM. `proof.py` lets an operator authenticate with one.
"""
