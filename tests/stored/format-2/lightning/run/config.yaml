seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: mine.Net
data:
  _target_: mine.Points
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
  inputs: 1
  pack: auto
  shard: auto
task:
  _target_: runner.integrations.lightning.LightningTask
  loss_name: null
  ignore: []
optimizer: null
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
evaluators: {}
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
  summary:
    depth: 3
  worst: null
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
  task: other
  input_shape: [3]
  features: 3
  outputs: null
  target_mean: null
  target_std: null
  target_transform: null
  class_weights: null
  longest_answer: null
  tabular: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
