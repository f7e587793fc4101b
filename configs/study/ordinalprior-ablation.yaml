# OrdinalPrior with feedback, and one part changed at a time. For its uses of the order, see
# study/grades-ablation.
extends: study/ordinalprior
axes:
  method:
    OrdinalPrior:
      config: method/ordinalprior
      trainer.callbacks.OrdinalPrior.feedback: true
      model.prediction: auto
  variant:
    whole: {}
    no refit: {trainer.callbacks.OrdinalPrior.refit: false}
    no feedback: {trainer.callbacks.OrdinalPrior.feedback: false}
    no adjustment: {trainer.callbacks.OrdinalPrior.tau: 0}
    no resampling: {trainer.callbacks.OrdinalPrior.resampling: 0}
    population: {trainer.callbacks.OrdinalPrior.target: population}

report:
  columns: variant
  tune: null
  baseline: {variant: whole}
