"""Chooses a worker for each ready task, delivers the task, and takes the worker's report.

A worker connects to one gateway, which leases tasks for it from every partition's leader:

1. `dispatcher.py` watches what the leaders have ready, and chooses the worker. Start there.
2. `task_selection.py` chooses which of the ready tasks that worker gets.
3. `leaser.py` leases those tasks from the leaders, and tracks what the worker holds.
4. `work_stream.py` sends them to the worker, and reads its reports and heartbeats.
5. `reports.py` and `heartbeats.py` pass those on to the leaders.
"""
