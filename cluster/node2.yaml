# Node 2 of three on one machine. node1.yaml explains each setting.

data_dir: .raftsched/example/node2
listen: 127.0.0.1:7410
join: [127.0.0.1:7401, 127.0.0.1:7411, 127.0.0.1:7421]
zone: zone2
