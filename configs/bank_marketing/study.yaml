# torchmc-study --config configs/bank_marketing/study.yaml
data:
  class_path: lightning_modules.data.BankMarketing
out: studies/bank_marketing
platt_on_probabilities: true
select_by: max_smece
base_models:
  mlp:
    kind: network
    settings: {layers: [128, BN, 256, BN, 128], batch_size: 256, learning_rate: 0.001, weight_decay: 0.00001, epochs: 50}
    with_calibration: {batch_size: 64, weight_decay: 0}
    search:
      layers: [[100], [128, BN, 128], [128, 256, 128], [128, BN, 256, BN, 128]]
      batch_size: [64, 128, 256, 512]
      learning_rate: [0.001, 0.0001, 0.00001, [0.00005, 0.00005, 0.00005, 0.00005, 0.00005, 0.00001]]
  random_forest:
    settings: {max_depth: null, min_samples_split: 10}
    with_calibration: {max_depth: 20}
    search: {max_depth: [null, 10, 20, 50], min_samples_split: [2, 5, 10]}
  svm:
    settings: {alpha: 0.0001}
    with_calibration: {alpha: 0.001}
    search: {alpha: [0.00001, 0.0001, 0.001, 0.01]}
  logistic_regression:
    settings: {C: 2}
    with_calibration: {C: 0.4}
    search: {C: [0.4, 1, 2, 4]}
  decision_tree:
    settings: {max_depth: 10, min_samples_split: 2}
    search: {max_depth: [null, 10, 20, 50], min_samples_split: [2, 5, 10]}
  naive_bayes: {}
