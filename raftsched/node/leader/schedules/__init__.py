"""How a leader fires schedules' ticks. scheduler.py runs the loop, and plans.py finds the ticks."""
