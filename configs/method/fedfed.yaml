trainer:
  callbacks+:
    - class_path: FedFed
