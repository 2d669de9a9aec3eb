# torchmc-train --config configs/qmnist/resnet50.yaml
# A short run on a subset, sized for a CPU.
data:
  class_path: lightning_modules.data.QMNIST
  init_args: {batch_size: 32, max_rows: 2000}
model:
  backbone: resnet50
  learning_rate: 0.001
trainer:
  max_epochs: 2
