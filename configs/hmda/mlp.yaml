# torchmc-train --config configs/hmda/mlp.yaml
data:
  class_path: lightning_modules.data.HMDA
  init_args: {batch_size: 128, calibration_fraction: 0.4}
model:
  backbone: mlp
  layers: [100]
  learning_rate: 0.001
  weight_decay: 0.00001
trainer:
  max_epochs: 30
