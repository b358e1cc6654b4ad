seed: 0
imports: []
run:
  dir: run
  name: null
  tags: []
  note: null
model:
  _target_: runner.models.tabular.Tabular
  features: 12
  outputs: 1
  varying: 12
  numbers: 6
  members: 2
  hidden: [4]
  embedding: 6
  bins: 4
  frequencies: 8
  dropout: 0.03
  number_dropout: 0.0
  flag_dropout: 0.0
  plain: 0.0
  softmax: false
data:
  _target_: runner.data.table.load_table
  path: rows.csv
  target: price
  val_path: null
  test_path: null
  split:
    val: 0.1
    test: 0.0
    seed: 0
    folds: 1
    fold: 0
  task: regression
  positive: null
  target_transform: log
  weight: null
  group: null
  time: day
  features: null
  drop: [note]
  numeric: []
  categorical: []
  date: []
  text: []
  clip: true
  max_categories: 100
  text_features: null
  pretrained: null
  max_length: null
  prompt: null
  messages: null
  template: null
  chat: null
  missing: []
  missing_target: error
  unseen_label: error
  sheet: null
  header: null
  delimiter: null
  decimal: null
  encoding: null
  date_order: null
  quoted: true
  skip: []
  revision: 2
split:
  val: 0.1
  test: 0.0
  seed: 0
  folds: 1
  fold: 0
loader:
  batch_size: 8
  eval_batch_size: 512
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
  mean: [5.443867283446735]
  std: [0.3553979901800833]
optimizer:
  _target_: runner.engine.soap.SOAP
  lr: 0.02
  betas: [0.9, 0.95]
  weight_decay: 0.08
  l2: 0.00012
  gentle_steps: 3
  average: 0.98
optimizers: null
scheduler:
  _target_: runner.engine.schedulers.Cosine
  total_steps: 24
  warmup: 0.125
  min_lr: 0.0
trainer:
  epochs: null
  steps: 24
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
    unit: step
    start: null
    batches: null
  log:
    every: 4
    unit: step
    start: null
    grad_norm: false
  checkpoint:
    every: 250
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
    linear: true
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
  input_shape: [12]
  features: 12
  outputs: 1
  target_mean: [5.443867283446735]
  target_std: [0.3553979901800833]
  target_transform: log
  class_weights: null
  longest_answer: null
  tabular:
    varying: 12
    numbers: 6
    embedding: 6
    members: 8
    dropout: 0.03
    number_dropout: 0.0
    flag_dropout: 0.0
    plain: 0.0
    softmax: false
    l2: 0.00012
    batch_size: 8
    steps: 24
    gentle_steps: 3
    warmup: 0.125
    evaluate_every: 1
    evaluate_from: null
  total_steps: 24
launcher:
  _target_: runner.sweep.launchers.Local
  fork: true
  share_data: true
