data.source: {train_size: 40, test_size: 10, side: 8, num_classes: 3}
data.partition: IID
data.partition.num_clients: 2
model.backbone.width: 1
trainer: {rounds: 2, devices: 1}
axes:
  config: [method/fedavg, method/localonly]
seeds: [0, 1]
