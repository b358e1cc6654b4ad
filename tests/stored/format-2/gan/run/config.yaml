seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: runner.models.gan.GAN
  shape: [1, 8, 8]
  latent: 2
  width: 4
data:
  _target_: runner.data.bundled.digits
  split:
    val: 0
    test: 0.0
    seed: 0
    folds: 1
    fold: 0
split:
  val: 0
  test: 0.0
  seed: 0
  folds: 1
  fold: 0
loader:
  batch_size: 256
  eval_batch_size: null
  shuffle: true
  drop_last: false
  workers: 0
  collate: null
  inputs: 1
  pack: auto
  shard: auto
task:
  _target_: runner.tasks.adversarial.Adversarial
  ema: 0.99
optimizer: null
optimizers:
  generator:
    match: generator.*
    _target_: torch.optim.Adam
    lr: 0.001
    betas: [0.5, 0.99]
  discriminator:
    match: discriminator.*
    _target_: torch.optim.Adam
    lr: 0.002
    betas: [0.5, 0.99]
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
  metric: train/loss
  mode: min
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
    every: 5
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
  samples: null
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
  input_shape: [1, 8, 8]
  features: 64
  outputs: 10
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
