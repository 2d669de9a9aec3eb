# torchmc-train --config configs/amazon_polarity/resnet56.yaml
data:
  class_path: lightning_modules.data.AmazonPolarity
  init_args: {batch_size: 32, calibration_fraction: 0.4}
model:
  backbone: text_resnet
  pretrained: glove.840B.300d
  learning_rate: 0.0001
trainer:
  max_epochs: 10
