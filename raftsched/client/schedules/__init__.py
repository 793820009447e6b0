"""Creating, reading and changing schedules."""
