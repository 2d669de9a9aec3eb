# torchmc-study --config configs/amazon_polarity/study.yaml
data:
  class_path: lightning_modules.data.AmazonPolarity
out: studies/amazon_polarity
fractions: [0, 0.2, 0.4]
seeds: [15, 25, 35]
platt_on_probabilities: true
select_by: max_smece
base_models:
  resnet56:
    kind: network
    settings:
      backbone: text_resnet
      pretrained: glove.840B.300d
      learning_rate: 0.0001
      batch_size: 32
      epochs: 10
