trainer:
  callbacks+:
    - class_path: ScaledUpdates
