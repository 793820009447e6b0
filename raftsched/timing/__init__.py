"""Arithmetic on time. Nothing here reads a clock of its own or does I/O."""
