# Node 1 of three on one machine. Start each in its own terminal, then form the cluster once:
#
#   raftctl serve --config cluster/node1.yaml
#   raftctl cluster init
#
# Flags and RAFTSCHED_* variables win over this file. See docs/operations.md.

# Made if it is missing. A relative path starts at the working directory.
data_dir: .raftsched/example/node1

# How many nodes to run here, one for each core. Each takes ten ports, so these three files would
# need ports further apart. See docs/processes.md.
# processes: 1

# For clients and workers. Any address but loopback takes `tls_dir`, or `insecure: true`.
listen: 127.0.0.1:7400

# For the other nodes. This is the default: the next port.
peer_listen: 127.0.0.1:7401

# For the dashboard, metrics and probes. This is the default: the port after that.
# http_listen: 127.0.0.1:7402

# `text` or `json`.
# log_format: text

# Peer addresses. A node may list its own, so all can have the same list.
join:
  - 127.0.0.1:7401
  - 127.0.0.1:7411
  - 127.0.0.1:7421

# The host by which the others reach this node, if it is not the one in `listen`.
# advertise: node1.example

# What `raftctl cert node` made. It turns on TLS and tokens; see docs/security.md.
# tls_dir: /etc/raftsched/tls

# With less disk free than this, its partitions refuse new work.
# min_free_mib: 1024

# A partition's replicas are spread over zones. The default is the host name.
zone: zone1
