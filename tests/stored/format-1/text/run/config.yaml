seed: 0
run:
  dir: run
  name: null
model:
  _target_: runner.models.gpt.GPT
  vocabulary: 18
  context: 8
  width: 8
  depth: 1
  heads: 2
  dropout: 0.1
data:
  _target_: runner.data.text.load_text
  path: book.txt
  context: 8
  stride: null
  encoding: null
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
  _target_: runner.tasks.Language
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
scheduler:
  _target_: runner.engine.schedulers.Cosine
  total_steps: 24
  warmup: 0.05
  min_lr: 0.0
trainer:
  epochs: 4
  steps: null
  accumulate: 2
  clip_norm: 0.5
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
  perplexity:
    _target_: runner.evaluators.Perplexity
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
  task: language
  input_shape: [8]
  features: 8
  outputs: 18
  target_mean: null
  target_std: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
