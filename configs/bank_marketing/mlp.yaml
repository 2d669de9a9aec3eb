# torchmc-train --config configs/bank_marketing/mlp.yaml
data:
  class_path: lightning_modules.data.BankMarketing
  init_args: {batch_size: 64, calibration_fraction: 0.4}
model:
  backbone: mlp
  layers: [128, BN, 256, BN, 128]
  learning_rate: 0.001
  weight_decay: 0
trainer:
  max_epochs: 50
