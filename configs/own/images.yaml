# torchmc-train --config configs/own/images.yaml
# A template: name your file and its columns.
data:
  class_path: lightning_modules.data.ImageFolder
  init_args:
    path: images/metadata.csv
    image: file
    label: outcome
    groups: [camera]
    size: 224
model:
  backbone: resnet18
trainer:
  max_epochs: 10
