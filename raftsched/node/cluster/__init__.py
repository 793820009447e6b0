"""Forming the cluster, deciding where replicas go, and following the catalog's settings.

formation.py creates or joins a cluster. placement_controller.py keeps the cluster map up to date,
using placement.py and map_changes.py. settings_cache.py is each node's copy of the settings, and
topology.py is its view of the other nodes. See "Moving a replica" in docs/architecture.md.
"""
