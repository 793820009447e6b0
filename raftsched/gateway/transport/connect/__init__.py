"""Serves every unary call over plain HTTP, by the Connect protocol.

Start at `endpoint.py`. `bodies.py` receives and encodes messages within the node's limits,
`json_requests.py` reads their JSON form, `errors.py` writes a failure, and `origins.py` decides
which web pages may call.
"""
