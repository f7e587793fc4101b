# Trains ConvNet on many clients whose classes are imbalanced. It was tuned on CIFAR-10, dealt as in
# protocol/imbalance. Give it after that preset, whose early stopping it removes.
# With other rounds, set model.lr_scheduler.T_max to their number too.
trainer:
  rounds: 500
  local_epochs: 1
  clients_per_round: 5
  monitor: val/balanced_accuracy
  gradient_clip_val: 5.0
  callbacks:
    - class_path: LogitAdjustment
    - class_path: FedAdam
      init_args:
        lr: 0.01
        beta1: 0.5
        # Large beside the updates, so that the server's steps shrink with the clients' rate.
        tau: 0.002
model:
  backbone: ConvNet
  head: CrossEntropy
  mean: 0.5
  std: 0.5
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      lr: 0.1
      weight_decay: 5.0e-4
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args:
      T_max: 500
data:
  batch_size: 32
  augmentation:
    class_path: Augmentation
    init_args:
      horizontal_flip: 0.5
      crop_padding: 4
      fill: reflect
      # These undo those of protocol/imbalance.
      rotation: 0.0
      brightness: 0.0
      contrast: 0.0
      saturation: 0.0
      hue: 0.0
