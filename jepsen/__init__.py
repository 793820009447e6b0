"""Puts raftsched under faults, records what happens, and checks the record against its promises."""
