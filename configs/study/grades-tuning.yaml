# The search behind the settings of study/grades. Each method tries learning rates, and values of its
# own setting at the middle rate. The outer values are needed only where the best is at an edge.
# A candidate runs once in each federation, each time against another fold of the training images.
# So the "test" scores here are those of these folds, and the sets' own test images take no part.
extends: study/grades
data.folds: 4

axes:
  candidate:
    middle: &middle
      model.optimizer.lr: 3e-3
      trainer.callbacks.HeadRefit.shrinkage: 0.05
      trainer.callbacks.FedNTD.beta: 1
      trainer.callbacks.MOON.mu: 1
    lr 0.0001: {<<: *middle, model.optimizer.lr: 0.0001}
    lr 0.0003: {<<: *middle, model.optimizer.lr: 0.0003}
    lr 0.001: {<<: *middle, model.optimizer.lr: 0.001}
    lr 0.01: {<<: *middle, model.optimizer.lr: 0.01}
    lr 0.03: {<<: *middle, model.optimizer.lr: 0.03}
    shrinkage 0.0001: {<<: *middle, trainer.callbacks.HeadRefit.shrinkage: 0.0001}
    shrinkage 0.0004: {<<: *middle, trainer.callbacks.HeadRefit.shrinkage: 0.0004}
    shrinkage 0.002:
      <<: *middle
      trainer.callbacks.OrdinalPrior.shrinkage: 0.002
      trainer.callbacks.HeadRefit.shrinkage: 0.002
    shrinkage 0.01:
      <<: *middle
      trainer.callbacks.OrdinalPrior.shrinkage: 0.01
      trainer.callbacks.HeadRefit.shrinkage: 0.01
    shrinkage 0.25:
      <<: *middle
      trainer.callbacks.OrdinalPrior.shrinkage: 0.25
      trainer.callbacks.HeadRefit.shrinkage: 0.25
    shrinkage 1: {<<: *middle, trainer.callbacks.HeadRefit.shrinkage: 1}
    shrinkage 5: {<<: *middle, trainer.callbacks.HeadRefit.shrinkage: 5}
    shrinkage 25: {<<: *middle, trainer.callbacks.HeadRefit.shrinkage: 25}
    tau 3: {<<: *middle, trainer.callbacks.FedLC.tau: 3}
    tau 30: {<<: *middle, trainer.callbacks.FedLC.tau: 30}
    tau 100: {<<: *middle, trainer.callbacks.FedLC.tau: 100}
    beta 0.03: {<<: *middle, trainer.callbacks.FedNTD.beta: 0.03}
    beta 0.1: {<<: *middle, trainer.callbacks.FedNTD.beta: 0.1}
    beta 0.3: {<<: *middle, trainer.callbacks.FedNTD.beta: 0.3}
    beta 3: {<<: *middle, trainer.callbacks.FedNTD.beta: 3}
    mu 0.04: {<<: *middle, trainer.callbacks.MOON.mu: 0.04}
    mu 0.2: {<<: *middle, trainer.callbacks.MOON.mu: 0.2}
    mu 5: {<<: *middle, trainer.callbacks.MOON.mu: 5}
  data.fold: [0, 1, 2]
exclude:
  - {method: [HeadRefit from all ten, Centralised]}
  - method: [FedLC, FedNTD, MOON with Binomial]
    candidate: [shrinkage 0.002, shrinkage 0.01, shrinkage 0.25]
  - method: [OrdinalPrior, FedLC, FedNTD, MOON with Binomial]
    candidate: [shrinkage 0.0001, shrinkage 0.0004, shrinkage 1, shrinkage 5, shrinkage 25]
  - method: [OrdinalPrior, HeadRefit on LogitAdjustment, HeadRefit on FedAvg, FedNTD, MOON with Binomial]
    candidate: [tau 3, tau 30, tau 100]
  - method: [OrdinalPrior, HeadRefit on LogitAdjustment, HeadRefit on FedAvg, FedLC, MOON with Binomial]
    candidate: [beta 0.03, beta 0.1, beta 0.3, beta 3]
  - method: [OrdinalPrior, HeadRefit on LogitAdjustment, HeadRefit on FedAvg, FedLC, FedNTD]
    candidate: [mu 0.04, mu 0.2, mu 5]
  - {federation: five clients, data.fold: [1, 2]}
  - {federation: two of ten, data.fold: [0, 2]}
  - {federation: scarce grade, data.fold: [0, 1]}
seeds: [100]
