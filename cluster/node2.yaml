# Node 2 of three on one machine. Start each in its own terminal, then form the cluster once:
#
#   raftctl serve --config cluster/node2.yaml
#   raftctl cluster init
#
# Flags and RAFTSCHED_* variables win over this file. See docs/operations.md.

# Made if it is missing. A relative path starts at the working directory.
data_dir: .raftsched/example/node2

# For clients and workers. There is no TLS or authentication, so on a real machine give only an
# address of a network that you trust.
listen: 127.0.0.1:7410

# For the other nodes. This is the default: the next port.
peer_listen: 127.0.0.1:7411

# Peer addresses. A node may list its own, so all can have the same list.
join:
  - 127.0.0.1:7401
  - 127.0.0.1:7411
  - 127.0.0.1:7421

# The host by which the others reach this node, if it is not the one in `listen`.
# advertise: node2.example

# A partition's replicas are spread over zones. The default is the host name.
zone: zone2
