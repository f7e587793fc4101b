trainer:
  callbacks+:
    - class_path: CUCB
