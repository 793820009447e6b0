"""X.509 certificates: making them, reading them, and proving that one holds an operator's."""
