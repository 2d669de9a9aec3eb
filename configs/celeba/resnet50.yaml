# torchmc-train --config configs/celeba/resnet50.yaml
data:
  class_path: lightning_modules.data.CelebA
  init_args: {batch_size: 64, calibration_fraction: 0.4, num_workers: 8}
model:
  backbone: resnet50
  preprocessing: imagenet
  optimizer: sgd
  learning_rate: 0.001
trainer:
  max_epochs: 50
