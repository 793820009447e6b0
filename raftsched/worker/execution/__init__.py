"""Runs handlers on threads, on an event loop or in separate processes.

Start at `executor.py`, which gives each attempt a slot and hands it to a pool (`thread_pool.py`,
`async_pool.py` or `process_pool.py`). Every pool calls the handler through `invoke.py`.
"""
