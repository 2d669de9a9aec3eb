# pytorch_lightning==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  backbone: mlp
  pretrained: null
  layers:
  - 100
  max_tokens: 300
  optimizer: adam
  learning_rate: 0.001
  weight_decay: 0.0
  momentum: 0.9
data:
  class_path: lightning_modules.data.Table
  init_args:
    features: null
    path: table.csv
    label: outcome
    groups:
    - sex
    - region
    classes: null
    batch_size: 64
    calibration_fraction: 0.4
    split_seed: 15
    max_rows: null
    num_workers: 0
head:
  class_path: torchmc.HKRR
  init_args:
    alpha: 0.1
    n_bins: 10
    discretize: true
    include_all: true
resume: null
