# Durán González (2025) found FedAvg far behind CLIMB, and FedFed little ahead of FedAvg, but does not
# state every setting. Each entry changes one setting of study/imbalance that might be the cause.
config: protocol/imbalance

axes:
  imbalance:
    quantity:
      data.partition: MinorityClasses
      data.partition.classes: [0, 1, 2]
      data.partition.keep: 0.1
      data.partition.mixed: 1
    double: {data.partition: Dirichlet, data.partition.alpha: 0.5}
  method:
    FedAvg: {config: method/fedavg}
    five epochs: {config: method/fedavg, trainer.local_epochs: 5}
    everyone: {config: method/fedavg, trainer.clients_per_round: null}
    patience 50: {config: method/fedavg, trainer.callbacks.EarlyStopping.patience: 50}
    CLIMB Shen:
      config: method/climb-shen
      trainer.clients_per_round: null
      # Its authors divide a dual step of 2 by the number of clients.
      trainer.callbacks.CLIMB.lr: 0.04
    FedFed Yang: {config: method/fedfed-yang}
seeds: [0, 1, 2]

report:
  heterogeneity: imbalance
