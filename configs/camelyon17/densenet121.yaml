# torchmc-train --config configs/camelyon17/densenet121.yaml
data:
  class_path: lightning_modules.data.Camelyon17
  init_args: {batch_size: 32, calibration_fraction: 0.4, num_workers: 8}
model:
  backbone: densenet121
  preprocessing: imagenet
  optimizer: sgd
  learning_rate: 0.001
  weight_decay: 0.01
trainer:
  max_epochs: 10
