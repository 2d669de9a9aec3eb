# torchmc-study --config configs/camelyon17/study.yaml
data:
  class_path: lightning_modules.data.Camelyon17
  init_args: {num_workers: 8}
out: studies/camelyon17
fractions: [0, 0.2, 0.4]
seeds: [15, 25, 35]
platt_on_probabilities: true
select_by: max_smece
base_models:
  densenet121:
    kind: network
    settings:
      backbone: densenet121
      preprocessing: imagenet
      optimizer: sgd
      learning_rate: 0.001
      weight_decay: 0.01
      batch_size: 32
      epochs: 10
  vit:
    kind: network
    settings:
      backbone: image_transformer
      pretrained: google/vit-base-patch16-224-in21k
      preprocessing: imagenet
      optimizer: sgd
      learning_rate: 0.001
      weight_decay: 0.01
      batch_size: 32
      epochs: 5
