# OrdinalPrior without its uses of the order. With the --folder of study/grades, the two share the
# runs of the whole method.
extends: study/grades
axes:
  variant:
    whole: {}
    no smoothing: &unsmoothed {trainer.callbacks.OrdinalPrior.fit_smoothing: false}
    no order loss: &lossless {trainer.callbacks.OrdinalPrior.order_loss: 0}
    neither: {<<: [*unsmoothed, *lossless]}
    no limit on draws: {trainer.callbacks.OrdinalPrior.max_draws: .inf}
exclude:
  - method:
      - HeadRefit on LogitAdjustment
      - HeadRefit on FedAvg
      - FedLC
      - FedNTD
      - MOON with Binomial
      - HeadRefit from all ten
      - Centralised
  - {federation: five clients}
  - {federation: two of ten, variant: no limit on draws}

report:
  rows: variant
  baseline: {variant: whole}
