# OrdinalPrior against its strongest rivals, on three graded sets in three federations.
# docs/results/ordinalprior.md describes the tables that it reads. On each set, each method has
# the best of its settings in study/grades-tuning.
data.augmentation.horizontal_flip: 0.5
data.val_fraction: 0.2
model.backbone: SmallNet
model.head: CrossEntropy
model.prediction: median
model.optimizer: Adam
model.optimizer.lr: 3e-3
trainer.rounds: 12
trainer.monitor: val/amae

axes:
  data:
    knees:
      data.source: ImageTable
      data.source.path: knee64/labels.csv
      data.source.group_column: patient
      data.source.split_column: split
      axes:
        federation:
          five clients: &five
            data.partition: BernoulliDirichlet
            data.partition.num_clients: 5
            data.partition.alpha: 0.9
            data.partition.p: 0.8
            data.partition.decay: 0.551
          two of ten: &cohort
            <<: *five
            data.partition.num_clients: 10
            trainer.clients_per_round: 2
            trainer.rounds: 30
          # Five patients or images of the last grade stay, for training and validation together.
          scarce grade: &scarce
            data.partition: MinorityClasses
            data.partition.classes: [4]
            data.partition.mixed: 0.5
            data.partition.keep: 0.03
        method:
          OrdinalPrior:
            <<: &ours {config: method/ordinalprior}
            model.optimizer.lr: 1e-2
          HeadRefit on LogitAdjustment:
            <<: &adjusted {config: [method/logitadjustment, method/headrefit]}
            trainer.callbacks.HeadRefit.shrinkage: 1
          HeadRefit on FedAvg: &plain {config: method/headrefit}
          FedLC: &fedlc {config: method/fedlc, trainer.callbacks.FedLC.tau: 10}
          FedNTD:
            <<: &fedntd {config: method/fedntd}
            trainer.callbacks.FedNTD.beta: 0.3
          # The best pair of Corbetta et al. (MIDL 2025) at this partition.
          MOON with Binomial:
            <<: &moon {config: method/moon-corbetta, model.head: Binomial, trainer.callbacks.MOON.mu: 1}
            trainer.callbacks.MOON.mu: 0.2
          HeadRefit from all ten:
            <<: &everyone {<<: *adjusted, trainer.callbacks.HeadRefit.clients: all}
            trainer.callbacks.HeadRefit.shrinkage: 1
          Centralised:
            <<: &pooled {config: [method/ordinalprior, method/centralized]}
            model.optimizer.lr: 1e-2
    BRACOL:
      data.source: ImageTable
      data.source.path: bracol/split.csv
      data.source.split_column: split
      data.image_size: [48, 96]
      axes:
        federation:
          five clients: *five
          two of ten: *cohort
          scarce grade: {<<: *scarce, data.partition.keep: 0.11}
        method:
          OrdinalPrior: *ours
          HeadRefit on LogitAdjustment: {<<: *adjusted, trainer.callbacks.HeadRefit.shrinkage: 0.25}
          HeadRefit on FedAvg: {<<: *plain, model.optimizer.lr: 1e-2}
          FedLC: *fedlc
          FedNTD: {<<: *fedntd, model.optimizer.lr: 1e-2}
          MOON with Binomial: {<<: *moon, model.optimizer.lr: 1e-2}
          HeadRefit from all ten: {<<: *everyone, trainer.callbacks.HeadRefit.shrinkage: 0.25}
          Centralised: *pooled
    RetinaMNIST:
      config: data/retinamnist
      axes:
        federation:
          five clients: *five
          two of ten: *cohort
          scarce grade: {<<: *scarce, data.partition.keep: 0.07}
        method:
          OrdinalPrior: {<<: *ours, model.optimizer.lr: 1e-3}
          HeadRefit on LogitAdjustment: {<<: *adjusted, trainer.callbacks.HeadRefit.shrinkage: 5}
          HeadRefit on FedAvg: {<<: *plain, trainer.callbacks.HeadRefit.shrinkage: 0.0004}
          FedLC: {<<: *fedlc, model.optimizer.lr: 1e-3}
          FedNTD: *fedntd
          MOON with Binomial: {<<: *moon, model.optimizer.lr: 1e-3}
          HeadRefit from all ten: {<<: *everyone, trainer.callbacks.HeadRefit.shrinkage: 5}
          Centralised: {<<: *pooled, model.optimizer.lr: 1e-3}
exclude:
  - {method: HeadRefit from all ten, federation: [five clients, scarce grade]}
  - {method: Centralised, federation: two of ten}
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

report:
  rows: method
  columns: federation
  metrics: [amae, mae, auoc, balanced_accuracy]
  baseline: {method: OrdinalPrior}
