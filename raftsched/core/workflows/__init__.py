"""Tasks that wait for each other, in a partition's state machine.

A *dependent* waits for its dependencies. A *parent* is run by no worker: it makes children and
ends with them. A sharded task, a broadcast and a workflow's run are parents, and a run's steps are
children that depend on each other.

When such a task ends, or is set going again, its parent is told at once. All that may be long is
a *chore*, done in bounded slices. What is told is always a task's present state, never a change,
so that telling it again or late does no harm.
"""
