# torchmc-train --config configs/qmnist/multiclass.yaml
# Ten classes: GroupSoftmax calibrates the probability of every digit.
data:
  class_path: lightning_modules.data.QMNIST
  init_args: {batch_size: 64}
model:
  backbone: resnet10t
  learning_rate: 0.001
task: multiclass
trainer:
  max_epochs: 3
