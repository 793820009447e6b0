"""The state machines. Given the same log, every replica writes the same bytes.

Nothing here reads a clock or a random source, and a user's mistake is a result, not an exception.
"""
