# torchmc-train --config configs/credit_default/mlp.yaml
data:
  class_path: lightning_modules.data.CreditDefault
  init_args: {batch_size: 128, calibration_fraction: 0.4}
model:
  backbone: mlp
  layers: [128, 256, 128]
  learning_rate: 0.01
  weight_decay: 0
trainer:
  max_epochs: 5
