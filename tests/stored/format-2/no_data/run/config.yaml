seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: mine.curve
data:
  _target_: runner.data.none.no_data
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
  inputs: 1
  pack: auto
  shard: auto
task:
  _target_: mine.Sine
optimizer:
  _target_: torch.optim.LBFGS
  lr: 1.0
  max_iter: 1
  history_size: 100
  line_search_fn: strong_wolfe
optimizers: null
scheduler: null
trainer:
  epochs: null
  steps: 20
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
    every: 100
    unit: step
    start: null
    batches: null
  log:
    every: 4
    unit: step
    start: null
    grad_norm: false
  checkpoint:
    every: 500
    unit: step
    start: null
    keep: 1
    best: 1
  early_stop:
    patience: null
    min_delta: 0.0
    baseline: null
  summary:
    depth: 3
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
  task: other
  input_shape: null
  features: null
  outputs: null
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
