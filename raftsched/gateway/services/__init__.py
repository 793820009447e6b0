"""The code of each public call, with a module or folder for each service in `proto/`.

A service's method validates the request, asks the partitions or the catalog, and builds the
response. A "view" is a stored record converted to its proto message. Start at `tasks/service.py`.
"""
