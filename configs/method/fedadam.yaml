trainer:
  callbacks+:
    - class_path: FedAdam
