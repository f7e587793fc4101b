# Table 1 of Corbetta et al. (MIDL 2025): FedProx at (2, 0.9), before and after it was tuned there.
config: [protocol/ordinal, method/fedprox]
data.partition: {alpha: 2, p: 0.9}
trainer.rounds: 100
trainer.local_epochs: 1

axes:
  method:
    FedProx: {trainer.callbacks.FedProx.mu: 0.5, model.optimizer.lr: 1e-4}
    FedProx re-tuned: {trainer.callbacks.FedProx.mu: 0.1, model.optimizer.lr: 1e-5}
  head:
    CrossEntropy: {model.head: CrossEntropy}
    Binomial: {model.head: Binomial}
    OrdinalEncoding: {model.head: OrdinalEncoding}
seeds: [0, 1, 3]
