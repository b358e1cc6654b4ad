seed: 0
imports: []
run:
  dir: /tmp/stored-6c65a7hh/project/run/002
  name: null
  tags: []
  note: null
model:
  _target_: runner.models.mlp.MLP
  features: 120
  outputs: 3
  hidden: [2]
  dropout: 0.0
data:
  _target_: runner.data.table.load_table
  path: rows.csv
  target: kind
  val_path: null
  test_path: null
  split:
    val: 0.2
    test: 0.0
    seed: 0
    folds: 2
    fold: 0
  task: classification
  positive: null
  target_transform: null
  weight: null
  group: null
  time: null
  features: null
  drop: []
  numeric: []
  categorical: [shop]
  date: []
  text: []
  clip: true
  max_categories: 100
  text_features: null
  pretrained: null
  max_length: null
  prompt: null
  messages: null
  template: null
  chat: null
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
  revision: 2
split:
  val: 0.2
  test: 0.0
  seed: 0
  folds: 2
  fold: 0
loader:
  batch_size: 16
  eval_batch_size: null
  shuffle: true
  drop_last: false
  workers: 0
  collate: null
  inputs: 1
  pack: auto
  shard: auto
task:
  _target_: runner.tasks.Classification
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.0
    weight: null
  val_loss: null
  evaluate_training: false
  ema: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
optimizers: null
scheduler: null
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
  overfit_batches: null
  recompute: []
monitor:
  metric: val/loss
  mode: auto
evaluators:
  classification_error:
    _target_: runner.evaluators.ClassificationError
    top_k: 1
    threshold: 0.5
    prefix: ''
    ignore_index: -100
hooks:
  evaluate:
    every: 1
    unit: epoch
    start: null
    batches: null
  log:
    every: 4
    unit: step
    start: null
    grad_norm: false
  checkpoint:
    every: 1
    unit: epoch
    start: null
    keep: 1
    best: 1
  early_stop:
    patience: null
    min_delta: 0.0
    baseline: null
  summary: null
  worst:
    rows: 2
  baselines:
    linear: false
    boosted: false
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
  trial_minutes: null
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
  task: classification
  input_shape: [120]
  features: 120
  outputs: 3
  target_mean: null
  target_std: null
  target_transform: null
  class_weights: null
  longest_answer: null
  tabular: null
  total_steps: 20
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
