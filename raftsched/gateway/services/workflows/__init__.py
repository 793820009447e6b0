"""WorkflowService. `service.py` has the calls; `graphs.py` validates and encodes the steps."""
