seed: 0
run:
  dir: run
  name: null
model:
  _target_: runner.models.mlp.MLP
  features: 4
  outputs: 3
  hidden: [6]
  dropout: 0.0
data:
  _target_: runner.data.arrays.load_arrays
  path: labels.npz
  dtype: auto
  task: multilabel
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
  batch_size: 8
  eval_batch_size: null
  shuffle: true
  drop_last: false
  workers: 0
  collate: null
task:
  _target_: runner.tasks.MultiLabel
  loss:
    _target_: torch.nn.BCEWithLogitsLoss
  val_loss: null
  evaluate_training: false
  ema: null
optimizer:
  _target_: torch.optim.RMSprop
  lr: 0.01
  alpha: 0.99
  momentum: 0.5
  weight_decay: 0.0
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  factor: 0.5
  patience: 1
  threshold: 0.9
  cooldown: 0
  min_lr: 0.0
trainer:
  epochs: 9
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
  precision_recall:
    _target_: runner.evaluators.PrecisionRecall
    positive_label: null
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
    every: 4
    unit: step
    start: null
  checkpoint:
    every: 1
    unit: epoch
    start: null
    keep: 1
  early_stop:
    patience: 5
    min_delta: 9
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
  task: multilabel
  input_shape: [4]
  features: 4
  outputs: 3
  target_mean: null
  target_std: null
  total_steps: 54
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
