trainer:
  callbacks+:
    - class_path: LabelNoise
