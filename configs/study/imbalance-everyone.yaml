# study/imbalance with all 50 clients in every round, except under CUCB, which needs a choice.
extends: study/imbalance
trainer.clients_per_round: null

axes:
  method:
    FedAvg: {config: method/fedavg}
    CUCB: {config: method/cucb, trainer.clients_per_round: 20}
    CLIMB: {config: method/climb}
    FedFed: {config: method/fedfed}
