trainer:
  rounds: 2
  run_dir: run
  devices: 1
  callbacks:
    - {class_path: MOON, init_args: {projection_size: 2}}
    - {class_path: CLIMB, init_args: {period: 1, lr: 1}}
model:
  backbone: {class_path: SmallNet, init_args: {width: 1}}
data:
  partition: Natural
  image_size: 8
  source:
    class_path: ImageTable
    init_args:
      path: labels.csv
      classes: [none, mild, severe]
      group_column: patient
      client_column: site
