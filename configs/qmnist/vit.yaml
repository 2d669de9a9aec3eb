# torchmc-train --config configs/qmnist/vit.yaml
# A short run on a subset, sized for a CPU.
data:
  class_path: lightning_modules.data.QMNIST
  init_args: {batch_size: 8, max_rows: 150}
model:
  backbone: image_transformer
  pretrained: google/vit-base-patch16-224
  learning_rate: 0.0001
trainer:
  max_epochs: 1
