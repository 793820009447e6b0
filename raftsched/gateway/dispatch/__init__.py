"""Workers' streams: choosing a worker for each ready task, and taking its reports."""
