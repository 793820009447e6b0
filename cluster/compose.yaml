# Three nodes in containers on one machine, to try things on:
#
#   docker compose -f cluster/compose.yaml up --build
#   export RAFTSCHED_ENDPOINTS=127.0.0.1:7400,127.0.0.1:7410,127.0.0.1:7420
#
# There is no TLS and no token here, so the ports are published on loopback alone.

name: raftsched

x-image: &image
  build:
    context: ..
    dockerfile: cluster/Dockerfile

x-node: &node
  <<: *image
  environment:
    RAFTSCHED_JOIN: node1:7401,node2:7401,node3:7401
    RAFTSCHED_NODE_PROCESSES: "1" # for each container
    RAFTSCHED_INSECURE: "1"
    # A node that was removed from the cluster then exits with 0, and so stays down.
    RAFTSCHED_IF_REMOVED: exit
  restart: on-failure
  ulimits:
    nofile: 65536
  healthcheck:
    test: [CMD, raftctl, cluster, status, --call-timeout, 2s]
    interval: 10s

services:
  # A node advertises its host name, which is also its zone.
  node1:
    <<: *node
    hostname: node1
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7402:7402"]
    volumes: ["node1:/var/lib/raftsched"]
  node2:
    <<: *node
    hostname: node2
    ports: ["127.0.0.1:7410:7400", "127.0.0.1:7412:7402"]
    volumes: ["node2:/var/lib/raftsched"]
  node3:
    <<: *node
    hostname: node3
    ports: ["127.0.0.1:7420:7400", "127.0.0.1:7422:7402"]
    volumes: ["node3:/var/lib/raftsched"]

  # Forms the cluster the first time, and only confirms it later.
  init:
    <<: *image
    command: [cluster, init, --endpoints, "node1:7400", --call-timeout, 60s]
    depends_on: [node1, node2, node3]

volumes:
  node1:
  node2:
  node3:
