"""Limits by task key, and the turns that keys take.

In a queue with key limits, each key's ready tasks lie in lanes of its own, which only `apply`
reads. What leaders offer to gateways is a *line*: a lane whose members are not tasks but *turns*,
one for each key that may start a task. So no memory grows with the number of keys.

A key that has had its turn goes to the back of the line. One that is at its `max_running` has no
turn until a task of it ends, and the turn of one that has used up its rate lies in the future.
"""
