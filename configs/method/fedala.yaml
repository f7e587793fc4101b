trainer:
  callbacks+:
    - class_path: FedALA
