# torchmc-train --config configs/celeba/vit.yaml
data:
  class_path: lightning_modules.data.CelebA
  init_args: {batch_size: 64, calibration_fraction: 0.4, num_workers: 8}
model:
  backbone: image_transformer
  pretrained: google/vit-base-patch16-224-in21k
  preprocessing: imagenet
  learning_rate: 0.0001
  weight_decay: 0.01
trainer:
  max_epochs: 10
