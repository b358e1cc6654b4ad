seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: runner.models.mlp.MLP
  features: 10
  outputs: 1
  hidden: [4]
  dropout: 0.0
data:
  _target_: runner.data.arrays.load_arrays
  path: amounts.npz
  dtype: auto
  task: regression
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
  inputs: 1
  pack: auto
  shard: auto
task:
  _target_: runner.tasks.Regression
  loss:
    _target_: torch.nn.MSELoss
  val_loss: null
  evaluate_training: false
  ema: null
  mean: null
  std: null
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
  regression:
    _target_: runner.evaluators.Regression
    prefix: ''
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
  task: regression
  input_shape: [10]
  features: 10
  outputs: 1
  target_mean: null
  target_std: null
  target_transform: null
  class_weights: null
  longest_answer: null
  tabular: null
  total_steps: 32
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
