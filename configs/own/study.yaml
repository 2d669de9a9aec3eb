# torchmc-study --config configs/own/study.yaml
# A template: name your file, its columns and your models.
data:
  class_path: lightning_modules.data.Table
  init_args:
    path: table.csv
    label: outcome
    groups: [sex, region]
out: studies/own
fractions: [0, 0.2, 0.4]
base_models:
  logistic_regression: {}
  boosting:
    kind: sklearn.ensemble.HistGradientBoostingClassifier
    settings: {max_iter: 100}
    search: {max_depth: [3, 6, null]}
  mlp:
    kind: network
    settings: {layers: [100], epochs: 10}
