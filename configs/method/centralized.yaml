# The baseline without federation: the clients' training and validation splits, pooled.
trainer:
  centralized: true
