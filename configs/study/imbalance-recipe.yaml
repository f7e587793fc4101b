# recipe/imbalance under the three imbalances of Durán González (2025).
config: [protocol/imbalance, recipe/imbalance]

axes:
  imbalance:
    quantity:
      data.partition: MinorityClasses
      data.partition.classes: [0, 1, 2]
      data.partition.keep: 0.1
      data.partition.mixed: 1
    label: {data.partition: LabelSubset, data.partition.fraction: 0.5}
    double: {data.partition: Dirichlet, data.partition.alpha: 0.5}
seeds: [0, 1, 2]

report:
  heterogeneity: imbalance
