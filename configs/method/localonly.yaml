trainer:
  callbacks+:
    - class_path: LocalOnly
