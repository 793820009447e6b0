"""Tasks that are linked to each other: dependencies, workflows, sharded tasks and broadcasts.

A *dependent* waits for its dependencies. A *parent* is never run by a worker: it creates children
and ends when they have. A sharded task, a broadcast and a workflow's run are parents, and a run's
steps are children that depend on each other.

When a linked task ends or restarts, its parent is updated at once. Anything that may take long,
such as notifying thousands of dependents, is queued as a *job* (`PendingWork`) and done in bounded
slices. An update carries a task's current state and never a change, so it is harmless if it arrives
late or twice.

Start with `links.py`, which has what a linked task stores, and `pending_work.py`, which runs the
jobs.
"""
