"""Strict order by key: in an `ordered` queue, a key's tasks start one at a time, first come first.

Each such task has a *rank*, which says when it was accepted. While it is unfinished it also has a
*place*: a row under its key that sorts by that rank. The task with a key's first place is its
*head*. Only the head waits in a lane, where it is like any other task to workers, limits and
credit. The others wait in one index for the whole queue, which no worker sees. All of this is on
disk, so memory does not grow with the number of keys.

A task only ever waits for tasks that were accepted before it, or that are running. That is also
true of dependencies, so the two together cannot deadlock.

`lifecycle` notes in `edits.py` which tasks have moved, and `places.py` acts on those notes after
each command. Start there. `commands.py` turns the setting on and off.
"""
