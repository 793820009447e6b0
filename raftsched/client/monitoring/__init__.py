"""Client calls that explain waiting tasks, read logs, forecast load and manage alerts."""
