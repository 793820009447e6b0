"""A client and a worker for each task queue that raftsched is compared with, and their servers."""
