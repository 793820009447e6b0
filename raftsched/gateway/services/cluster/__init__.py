"""ClusterService: forming, inspecting and verifying the cluster."""
