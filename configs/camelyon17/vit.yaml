# torchmc-train --config configs/camelyon17/vit.yaml
data:
  class_path: lightning_modules.data.Camelyon17
  init_args: {batch_size: 32, calibration_fraction: 0.4, num_workers: 8}
model:
  backbone: image_transformer
  pretrained: google/vit-base-patch16-224-in21k
  preprocessing: imagenet
  optimizer: sgd
  learning_rate: 0.001
  weight_decay: 0.01
trainer:
  max_epochs: 5
