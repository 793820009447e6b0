"""Taking, checking and restoring backups."""
