# torchmc-train --config configs/qmnist/top_label.yaml
# Ten classes: the head calibrates the confidence in the predicted digit.
data:
  class_path: lightning_modules.data.QMNIST
  init_args: {batch_size: 64}
model:
  backbone: resnet10t
  learning_rate: 0.001
head:
  class_path: torchmc.TopLabel
  init_args:
    head: {class_path: torchmc.GroupSplines}
trainer:
  max_epochs: 3
