"""Measures three nodes that are far apart: `python -m benchmarks.regions 20 50 80`.

`network.py` joins their network namespaces by slow links, and `__main__.py` runs the workloads.
"""
