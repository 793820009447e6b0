"""What several commands share: options, output and exit codes."""
