"""Explanations, logs, forecasts and alerts."""
