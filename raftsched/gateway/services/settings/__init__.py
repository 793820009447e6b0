"""QueueService, TypeService and TenantService, which keep limits and defaults in the catalog.

Start at `store.py`, which the three share. `views.py` has the table of each kind's fields.
"""
