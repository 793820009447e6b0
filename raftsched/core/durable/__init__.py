"""Durable functions: the journal and the mailbox that lie beside a task.

`records` has what is stored, and `journal` and `mailbox` keep the rows. `writes` applies what
workers record, `waits` suspends and wakes tasks, and `children` starts other tasks. `cancelling`,
`reports` and `retries` are where a task with a journal differs from a plain one.
docs/internals/durable-functions.md explains the whole.
"""
