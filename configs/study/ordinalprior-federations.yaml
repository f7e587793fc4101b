# The preset method/ordinalprior, unchanged, on new seeds and in three federations. The schedule is
# the default one, which is slower and longer than that of study/ordinalprior. FedLC was the best
# rival there, on validation.
extends: study/ordinalprior
model.optimizer.lr: 1e-3
trainer.rounds: 20

axes:
  method:
    FedAvg: {model.head: Binomial}
    FedLC: {config: method/fedlc, trainer.callbacks.FedLC.tau: 10}
    OrdinalPrior: {config: method/ordinalprior, model.prediction: median}
  partition:
    harshest: {}
    mildest: {data.partition.alpha: 10, data.partition.p: 0.99, data.partition.decay: 0}
    50 clients: {data.partition.num_clients: 50}
seeds: [5, 6, 7, 8, 9, 10, 11, 12]
exclude:
  - {partition: [mildest, 50 clients], method: FedLC}
  - {partition: [mildest, 50 clients], seed: [10, 11, 12]}

report:
  tune: null
