# torchmc-train --config configs/civilcomments/distilbert.yaml
data:
  class_path: lightning_modules.data.CivilComments
  init_args: {batch_size: 16, calibration_fraction: 0.4}
model:
  backbone: text_transformer
  pretrained: distilbert/distilbert-base-uncased
  max_tokens: 300
  learning_rate: 0.00001
  weight_decay: 0.01
trainer:
  max_epochs: 10
