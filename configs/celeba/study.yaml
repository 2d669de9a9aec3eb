# torchmc-study --config configs/celeba/study.yaml
data:
  class_path: lightning_modules.data.CelebA
  init_args: {num_workers: 8}
out: studies/celeba
fractions: [0, 0.2, 0.4]
seeds: [15, 25, 35]
platt_on_probabilities: true
select_by: max_smece
base_models:
  resnet50:
    kind: network
    settings:
      backbone: resnet50
      preprocessing: imagenet
      optimizer: sgd
      learning_rate: 0.001
      batch_size: 64
      epochs: 50
  vit:
    kind: network
    settings:
      backbone: image_transformer
      pretrained: google/vit-base-patch16-224-in21k
      preprocessing: imagenet
      learning_rate: 0.0001
      weight_decay: 0.01
      batch_size: 64
      epochs: 10
