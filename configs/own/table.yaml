# torchmc-train --config configs/own/table.yaml
# A template: name your file and its columns.
data:
  class_path: lightning_modules.data.Table
  init_args:
    path: table.csv
    label: outcome
    groups: [sex, region]
model:
  backbone: mlp
  layers: [100]
trainer:
  max_epochs: 10
