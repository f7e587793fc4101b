trainer:
  callbacks+:
    - class_path: FedProx
