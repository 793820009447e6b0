"""The indexes by which tasks are found: by time, by the error of a dead letter, and by own id.

`timelines.py` has their layout, `edits.py` keeps them up to date, and `building.py` enters the
tasks that are older than the indexes. `by_time.py` and `overview.py` read them.
"""
