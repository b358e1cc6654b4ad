seed: 0
run:
  dir: /tmp/example/sweep/000
  name: null
model:
  _target_: torch.nn.Linear
  in_features: 30
  out_features: 2
data:
  _target_: runner.data.bundled.breast_cancer
  split:
    val: 0.2
    test: 0.0
    seed: 0
    folds: 1
    fold: 0
split:
  val: 0.2
  test: 0.0
  seed: 0
  folds: 1
  fold: 0
loader:
  batch_size: 32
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
  _target_: torch.optim.SGD
  lr: 0.0101917
  momentum: 0.0
  nesterov: false
  weight_decay: 0.0
scheduler: null
trainer:
  epochs: 2
  steps: null
  accumulate: 1
  clip_norm: null
  device: auto
  threads: auto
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
  last_column_auc:
    _target_: runner.evaluators.LastColumnAUC
    bins: null
    prefix: ''
    ignore_index: -100
  precision_recall:
    _target_: runner.evaluators.PrecisionRecall
    positive_label: 1
    threshold: 0.5
    convention: sklearn
    prefix: ''
    ignore_index: -100
hooks:
  evaluate:
    every: 1
    unit: epoch
    start: null
  log:
    every: 50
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
  summary: null
  worst:
    rows: 12
  halt:
    _target_: halt.Halt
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
  task: classification
  input_shape: [30]
  features: 30
  outputs: 2
  target_mean: null
  target_std: null
  total_steps: 30
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
