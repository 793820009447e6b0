"""ScheduleService. `service.py` has the calls; `views.py` parses and shows schedules."""
