"""Registering and running workflows."""
