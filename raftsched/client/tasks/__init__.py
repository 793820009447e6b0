"""Tasks in the client. Start at `operations.py`, which has the calls.

A submission is a `NewTask` (`new_task.py`, `options.py`). `coalescer.py` or `submit_many.py` puts
it in a `Batch` (`batch.py`), which is sent as one call. `chunks.py` sorts a bulk's tasks among
its batches. `records.py` has the `Task` that comes back.
"""
