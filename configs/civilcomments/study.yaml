# torchmc-study --config configs/civilcomments/study.yaml
data:
  class_path: lightning_modules.data.CivilComments
out: studies/civilcomments
fractions: [0, 0.2, 0.4]
seeds: [15, 25, 35]
platt_on_probabilities: true
select_by: max_smece
base_models:
  distilbert:
    kind: network
    settings:
      backbone: text_transformer
      pretrained: distilbert/distilbert-base-uncased
      max_tokens: 300
      learning_rate: 0.00001
      weight_decay: 0.01
      batch_size: 16
      epochs: 10
