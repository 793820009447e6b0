"""JournalService: the calls behind durable functions."""
