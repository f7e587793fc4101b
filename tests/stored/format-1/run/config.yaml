seed_everything: 0
trainer:
  rounds: 2
  local_epochs: 1
  clients_per_round: null
  callbacks:
  - class_path: fl_lightning.callbacks.FedAvg
    init_args:
      weighting: samples
  - class_path: fl_lightning.callbacks.MOON
    init_args:
      mu: 5.0
      temperature: 0.5
      projection_size: 2
  - class_path: fl_lightning.callbacks.CLIMB
    init_args:
      lr: 1.0
      tolerance: 0.002
      max_dual: 5.0
      period: 1
  monitor: val/auoc
  centralized: false
  run_dir: /tmp/project/run
  accelerator: auto
  devices: 1
  num_nodes: null
  threads: 1
  precision: 32-true
  deterministic: false
  allow_code_change: false
  wandb:
    mode: null
    project: null
    entity: null
    group: null
    name: null
    tags: []
    max_clients: 100
    labels: {}
model:
  backbone:
    class_path: fl_lightning.models.SmallNet
    init_args:
      width: 1
      dropout: 0.0
  head:
    class_path: fl_lightning.models.Binomial
    init_args:
      eta: 1.0
  optimizer:
    class_path: torch.optim.Adam
    init_args:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.0
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
      decoupled_weight_decay: false
  prediction: mode
  mean: 0.5
  std: 0.5
data:
  source:
    class_path: fl_lightning.data.ImageTable
    init_args:
      classes:
      - none
      - mild
      - severe
      image_column: image
      label_column: label
      group_column: patient
      client_column: site
      split_column: null
      root: null
      sheet: null
      path: /tmp/project/labels.csv
  partition:
    class_path: fl_lightning.data.Natural
    init_args: {}
  augmentation:
    class_path: fl_lightning.data.Augmentation
    init_args:
      horizontal_flip: 0.0
      vertical_flip: 0.0
      crop_padding: 0
      rotation: 0.0
      rotation_probability: 1.0
      brightness: 0.0
      contrast: 0.0
      saturation: 0.0
      hue: 0.0
      jitter_probability: 1.0
  batch_size: 32
  val_fraction: null
  test_fraction: 0.2
  test_seed: 0
  image_size:
  - 8
  - 8
  channels: null
  cache_dir: null
  bit_depth: null
  window: null
  held_out_site: null
  folds: null
  fold: 0
  skip_bad: false
  on_device: null
