"""MonitorService: explanations, logs and forecasts."""
