# Fundus images in five grades of retinopathy (Yang et al., 2023; CC BY 4.0), fetched on first use.
data:
  source:
    class_path: MedMNIST
    init_args:
      name: retinamnist
  image_size: null
