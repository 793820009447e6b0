"""TaskService: submits, reads and changes tasks.

`service.py` has the calls. A new task goes through `submitting.py`, with `specs.py` for its options
and `dependencies.py` for `depends_on`. `views.py` converts stored tasks to proto messages.
"""
