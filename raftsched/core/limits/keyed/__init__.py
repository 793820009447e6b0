"""Concurrency and rate limits for each task key, such as one running task for each customer.

In a queue with key limits, each key's ready tasks are in lanes of its own, which only the state
machine reads. The leader instead offers gateways a *line*: a lane whose members are *turns*, one
for each key that may start a task. So memory does not grow with the number of keys.

A key that has had its turn goes to the back of the line. A key at its `max_running` has no turn
until one of its tasks ends, and a key that has used up its rate has a turn in the future.

Start with `turns.py`, which takes turns, and `edits.py`, which puts keys back in line.
"""
