# torchmc-train --config configs/own/labels.yaml
# A template for a multilabel model: each label is a column of 0/1 or yes/no, or -100 if not known.
data:
  class_path: lightning_modules.data.Table
  init_args:
    path: labels.csv
    label: [asthma, diabetes, stroke]
    groups: [sex, region]
model:
  backbone: mlp
  layers: [100]
trainer:
  max_epochs: 10
