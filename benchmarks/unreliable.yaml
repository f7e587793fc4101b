# One of five clients sends its update times -10. Give the images with --data.source.path.
data.source: ImageFolder
data.partition: IID
trainer.rounds: 10
trainer.wandb.mode: disabled
axes:
  method:
    FedAvg: {}
    TrimmedMean: {config: method/trimmedmean}
  clients:
    honest: {}
    one scales: {config: method/scaledupdates}
seeds: [0, 1, 2]
report: {rows: clients, metrics: amae}
