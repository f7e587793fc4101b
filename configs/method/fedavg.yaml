trainer:
  callbacks+:
    - class_path: FedAvg
