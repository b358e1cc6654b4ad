seed: 0
run:
  dir: run
  name: null
model:
  _target_: mine.Net
data:
  _target_: mine.Points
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
  _target_: mine.Penalised
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.03
  betas: [0.9, 0.999]
  eps: 1.0e-08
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
  tally:
    _target_: mine.Tally
    every: 4
    unit: step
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
  input_shape: [3]
  features: 3
  outputs: 3
  target_mean: null
  target_std: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
