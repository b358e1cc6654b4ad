seed: 0
run:
  dir: run
  name: null
model:
  _target_: runner.models.hf.load_classifier
  name: tiny
  outputs: 2
  input_shape: [9]
  pretrained: true
  hf_processor: tiny
  config: {}
  trust_remote_code: false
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
    folds: 1
    fold: 0
  task: classification
  weight: null
  group: null
  time: null
  features: [note]
  drop: []
  numeric: []
  categorical: []
  date: []
  text: []
  max_categories: 100
  text_features: null
  pretrained: tiny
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
  test: 0.0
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
  lr: 0.01
  betas: [0.9, 0.999]
  eps: 0.001
  weight_decay: 0.01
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
freeze: [bert.embeddings.position_embeddings]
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
  task: classification
  input_shape: [9]
  features: 9
  outputs: 2
  target_mean: null
  target_std: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
