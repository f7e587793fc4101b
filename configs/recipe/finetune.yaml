# Fine-tunes an ImageNet ResNet-18, whose weights are downloaded once from Hugging Face.
# With other rounds, set model.lr_scheduler.T_max to their number too.
trainer:
  rounds: 6
  keep_optimizer_state: true
model:
  backbone:
    class_path: ResNet
    init_args:
      arch: resnet18
      weights: timm/resnet18.a1_in1k
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  head: CrossEntropy
  prediction: auto
  optimizer:
    class_path: torch.optim.AdamW
    init_args:
      # These weights are unusually large, so they need a high rate. Lower it for other weights.
      lr: 3.0e-3
      weight_decay: 0.05
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args:
      T_max: 6
data:
  batch_size: 32
  augmentation:
    class_path: Augmentation
    init_args:
      horizontal_flip: 0.5
      crop_padding: 6
