seed: 0
run:
  dir: run
  name: null
model:
  _target_: runner.models.mlp.MLP
  features: 20
  outputs: 1
  hidden: [4]
  dropout: 0.0
data:
  _target_: runner.data.table.load_table
  path: rows.csv
  target: price
  val_path: null
  test_path: null
  split:
    val: 0.2
    test: 0.1
    seed: 0
    folds: 1
    fold: 0
  task: regression
  weight: null
  group: null
  time: null
  features: null
  drop: []
  numeric: []
  categorical: []
  date: []
  text: [note]
  max_categories: 100
  text_features: 8
  pretrained: null
  max_length: null
  missing: []
  missing_target: error
  unseen_label: error
  sheet: null
  header: null
  delimiter: null
  decimal: null
  encoding: null
  date_order: null
  quoted: true
  skip: []
split:
  val: 0.2
  test: 0.1
  seed: 0
  folds: 1
  fold: 0
loader:
  batch_size: 8
  eval_batch_size: null
  shuffle: true
  drop_last: false
  workers: 0
  collate: null
task:
  _target_: runner.tasks.Regression
  loss:
    _target_: torch.nn.MSELoss
  val_loss: null
  evaluate_training: false
  ema: 0.8
  mean: [234.64285714285714]
  std: [74.31875409938164]
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.03
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
  groups:
    biases:
      match: '*.bias'
      lr: 0.01
      weight_decay: 0
scheduler:
  _target_: runner.engine.schedulers.Cosine
  total_steps: 24
  warmup: 0.05
  min_lr: 0.0
trainer:
  epochs: 4
  steps: null
  accumulate: 1
  clip_norm: null
  device: cpu
  threads: 1
  precision: fp32
  tf32: false
  channels_last: auto
  compile: false
  devices: 1
  strategy: ddp
  profile: false
monitor:
  metric: val/loss
  mode: auto
evaluators:
  regression:
    _target_: runner.evaluators.Regression
    prefix: ''
hooks:
  evaluate:
    every: 1
    unit: epoch
    start: null
  log:
    every: 4
    unit: step
    start: null
  checkpoint:
    every: 1
    unit: epoch
    start: null
    keep: 1
  early_stop:
    patience: null
    min_delta: 0.0
    baseline: null
  summary:
    depth: 3
  worst:
    rows: 2
  stopper:
    _target_: stopper.Stopper
loggers: {}
init_from: null
init_strict: true
freeze: []
sweep:
  dir: null
  sampler: grid
  trials: null
  minutes: null
  seed: 0
  pruner: null
  grace: 1
  seeds: 1
  folds: 1
  jobs: auto
  fail_fast: false
  params: {}
  paired: []
  exclude: []
facts:
  task: regression
  input_shape: [20]
  features: 20
  outputs: 1
  target_mean: [234.64285714285714]
  target_std: [74.31875409938164]
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
