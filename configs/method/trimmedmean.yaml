trainer:
  callbacks+:
    - class_path: TrimmedMean
