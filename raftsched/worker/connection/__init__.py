"""The worker's stream to the cluster: tasks in; reports and heartbeats out."""
