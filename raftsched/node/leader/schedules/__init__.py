"""How a leader plans schedules' ticks and fires them."""
