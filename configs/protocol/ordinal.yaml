# The protocol of Corbetta et al. (MIDL 2025), with FedAvg's schedule and the mildest partition.
# Give the data's folder with --data.source.path.
trainer:
  rounds: 20
  local_epochs: 5
  clients_per_round: null
  monitor: val/auoc
model:
  backbone:
    class_path: ResNet
    init_args:
      arch: resnet34
      weights: IMAGENET1K_V1
  head: Binomial
  optimizer:
    class_path: torch.optim.Adam
    init_args:
      lr: 1.0e-5
      weight_decay: 5.0e-4
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
data:
  source: CSAWM
  partition:
    class_path: BernoulliDirichlet
    init_args:
      num_clients: 5
      alpha: 10.0
      p: 0.99
      decay: 0.0
  augmentation:
    class_path: Augmentation
    init_args:
      horizontal_flip: 0.5
      vertical_flip: 0.5
      rotation: 10.0
      rotation_probability: 0.3
      brightness: 0.2
      contrast: 0.2
      jitter_probability: 0.3
  image_size: [632, 512]
  batch_size: 16
  val_fraction: 0.2
