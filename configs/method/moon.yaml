trainer:
  callbacks+:
    - class_path: MOON
