# torchmc-train --config configs/meps/mlp.yaml
data:
  class_path: lightning_modules.data.MEPS
  init_args: {batch_size: 16, calibration_fraction: 0.4}
model:
  backbone: mlp
  layers: [100]
  learning_rate: 0.0001
  weight_decay: 0.00001
trainer:
  max_epochs: 50
