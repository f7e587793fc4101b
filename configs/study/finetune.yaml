# recipe/finetune on knee X-rays at 128×128: at the mildest and harshest partitions of Corbetta et al.
# (MIDL 2025), and without federation.
# It reads them from a table with the columns image, label, patient and split.
config: [recipe/finetune, method/ordinalprior]
data.source: ImageTable
data.source.path: knee128/labels.csv
data.source.group_column: patient
data.source.split_column: split
data.partition: BernoulliDirichlet
data.partition.num_clients: 5
data.partition.alpha: 10
data.partition.p: 0.99
trainer.monitor: val/amae

axes:
  training:
    mildest: {}
    harshest: {data.partition.alpha: 0.9, data.partition.p: 0.8, data.partition.decay: 0.551}
    centralised: {config: method/centralized}
seeds: [0, 1, 2]

report:
  baseline:
    - {training: centralised}
