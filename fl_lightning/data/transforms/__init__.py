"""The transforms of torchvision, Kornia and MONAI as augmentation."""
