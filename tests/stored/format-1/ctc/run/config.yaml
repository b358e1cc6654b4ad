seed: 0
run:
  dir: run
  name: null
model:
  _target_: runner.models.strip_readers.CRNN
  input_shape: [1, 8, 24]
  outputs: 11
  channels: 2
  hidden: 4
  dropout: 0.1
data:
  _target_: runner.data.strips.digit_sequences
  split:
    val: 0.2
    test: 0.0
    seed: 0
    folds: 1
    fold: 0
  strips: 48
  shortest: 2
  longest: 3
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
  _target_: runner.tasks.CTC
  loss:
    _target_: torch.nn.CTCLoss
    blank: 0
    zero_infinity: true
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
  ctc_edit_distance:
    _target_: runner.evaluators.CTCEditDistance
    blank: 0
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
  task: ctc
  input_shape: [1, 8, 24]
  features: 192
  outputs: 11
  target_mean: null
  target_std: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
