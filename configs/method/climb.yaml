trainer:
  callbacks+:
    - class_path: CLIMB
