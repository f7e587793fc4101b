# Whether bf16 reaches float32's test score. Give the file with --data.source.path.
config: data/retinamnist
trainer.rounds: 10
trainer.wandb.mode: disabled
axes:
  trainer.precision: [32-true, bf16-mixed]
seeds: [0, 1, 2, 3, 4]
report: {metrics: [amae, auoc]}
