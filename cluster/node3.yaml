# Node 3 of three on one machine. node1.yaml explains each setting.

data_dir: .raftsched/example/node3
listen: 127.0.0.1:7420
join: [127.0.0.1:7401, 127.0.0.1:7411, 127.0.0.1:7421]
zone: zone3
