"""Batch handlers, which run many tasks in one call. docs/batches.md is the manual.

Each task is called an item. `gathering.py` decides which items go together, `context.py` is what
the handler sees of them, and `calling.py` calls it. The test cluster uses those three as well.
`batcher.py` joins them to a real worker's executor, and `limit_warnings.py` tells a starting worker
of limits that will keep its batches from filling.
"""
