# OrdinalPrior against the four methods of Corbetta et al. (MIDL 2025) and eight other rivals, at
# the harshest partition.
# It reads knee X-rays from a table with the columns image, label, patient and split.
# Every method has three candidates, which for those four are the three heads of Corbetta et al.
# Validation AMAE chooses the round, the prediction rule and the candidate.
data.source: ImageTable
data.source.path: knee64/labels.csv
data.source.group_column: patient
data.source.split_column: split
data.partition: BernoulliDirichlet
data.partition.num_clients: 5
data.partition.alpha: 0.9
data.partition.p: 0.8
data.partition.decay: 0.551
data.augmentation.horizontal_flip: 0.5
model.backbone: SmallNet
model.head: CrossEntropy
model.prediction: auto
model.optimizer: Adam
model.optimizer.lr: 3e-3
trainer.rounds: 12
trainer.monitor: val/amae

axes:
  method:
    FedAvg:
      axes: &heads
        model.head: [CrossEntropy, Binomial, OrdinalEncoding]
    FedProx: {config: method/fedprox, trainer.callbacks.FedProx.mu: 0.1, axes: *heads}
    MOON: {config: method/moon, axes: *heads}
    FedALA: {config: method/fedala, axes: *heads}
    FedSAM:
      config: method/fedsam
      axes:
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          Binomial rho 0.02: {model.head: Binomial, trainer.callbacks.FedSAM.rho: 0.02}
    FedSoup:
      config: method/fedsoup
      axes: &candidate_heads
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          OrdinalEncoding: {model.head: OrdinalEncoding}
    FedRep: {config: method/fedrep, axes: *candidate_heads}
    FedBABU: {config: method/fedbabu, axes: *candidate_heads}
    LogitAdjustment: {config: method/logitadjustment, axes: *candidate_heads}
    FedLC:
      config: method/fedlc
      axes:
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          CrossEntropy tau 10: {trainer.callbacks.FedLC.tau: 10}
    FedRS:
      config: method/fedrs
      axes:
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          Binomial alpha 0.1: {model.head: Binomial, trainer.callbacks.FedRS.alpha: 0.1}
    FedVLS:
      config: method/fedvls
      axes:
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          CrossEntropy tau 1.5: {trainer.callbacks.FedVLS.tau: 1.5}
    OrdinalPrior:
      config: method/ordinalprior
      model.prediction: auto
      axes:
        candidate:
          CrossEntropy: {}
          Binomial: {model.head: Binomial}
          Triangular: {model.head: Triangular}
seeds: [0, 1, 2, 3, 4]

report:
  rows: null
  metrics: [amae, mae, auoc, balanced_accuracy]
  tune: candidate
  baseline: {method: OrdinalPrior}
