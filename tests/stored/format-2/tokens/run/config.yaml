seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: runner.models.gpt.GPT
  vocabulary: 12
  context: 8
  width: 8
  depth: 1
  heads: 2
  dropout: 0.0
  positions: rotary
  qk_norm: true
  activation: relu2
  zero_init: false
  tie_head: false
data:
  _target_: runner.data.tokens.load_tokens
  path: ids.npy
  val_path: null
  test_path: null
  dtype: null
  vocabulary: null
  context: 8
  stride: null
  split:
    val: 0.2
    test: 0.0
    seed: 0
    folds: 1
    fold: 0
  pretrained: null
  pretrained_config: null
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
  _target_: runner.tasks.Language
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.0
    weight: null
  val_loss: null
  evaluate_training: false
  ema: null
  generate: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas: [0.9, 0.999]
  eps: 0.001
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
  perplexity:
    _target_: runner.evaluators.Perplexity
    prefix: ''
    ignore_index: -100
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
  task: language
  input_shape: [8]
  features: 8
  outputs: 12
  target_mean: null
  target_std: null
  target_transform: null
  class_weights: null
  longest_answer: null
  tabular: null
  total_steps: 28
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
