# torchmc-study --config configs/acs_income/study.yaml
data:
  class_path: lightning_modules.data.ACSIncome
out: studies/acs_income
platt_on_probabilities: true
select_by: max_smece
base_models:
  mlp:
    kind: network
    settings: {layers: [128, BN, 256, BN, 128], batch_size: 128, learning_rate: 0.001, weight_decay: 0, epochs: 50}
    with_calibration: {batch_size: 64}
    search:
      layers: [[128, BN, 128], [128, 256, 128], [128, BN, 256, BN, 128]]
      batch_size: [32, 64, 128]
      learning_rate: [0.01, 0.001, 0.0001, 0.00001]
  random_forest:
    settings: {max_depth: 20, min_samples_split: 10}
    search: {max_depth: [null, 10, 20, 50], min_samples_split: [2, 5, 10]}
  svm:
    settings: {alpha: 0.001}
    with_calibration: {alpha: 0.0001}
    search: {alpha: [0.00001, 0.0001, 0.001, 0.01]}
  logistic_regression:
    settings: {C: 0.4}
    search: {C: [0.4, 1, 2, 4]}
  decision_tree:
    settings: {max_depth: 10, min_samples_split: 10}
    with_calibration: {min_samples_split: 5}
    search: {max_depth: [null, 10, 20, 50], min_samples_split: [2, 5, 10]}
  naive_bayes: {}
