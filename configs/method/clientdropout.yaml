trainer:
  callbacks+:
    - class_path: ClientDropout
