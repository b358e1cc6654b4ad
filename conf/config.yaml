# Every run starts from these values. A project's own conf/config.yaml is laid over them.
defaults:
  - _self_
  - scheduler: none
  - optimizer: adamw # An option can choose for the groups above its own, as model=hf does.
  - model: mlp
  - data: digits # A data option brings its task, and the task its evaluators.
  - hooks: default
  - loggers: []
  - launcher: local
  - experiment: null

seed: 0
allow: [] # Checks to go on despite. A failed check prints its name.
imports: [] # Modules that register resolvers or ConfigStore entries.
run:
  dir: null # Default: runs/<time>-<name>-<id>
  name: null
  tags: []
  note: null
init_from: null # A run or a weights file to start from.
init_prefix: null # Take only this part of those weights, such as backbone.
init_strict: true
freeze: [] # Patterns of parameter names.
unfreeze_at: null # After this many epochs, `freeze` ends.
optimizers: null # name: {match: ..., _target_: ...}, in place of `optimizer`.
split: # For the splits that the data lacks.
  val: 0.2
  test: 0.0
  seed: 0
  folds: 1
  fold: 0
  copies: together # Copies of a row stay in one split. apart splits them like any other rows.
loader:
  batch_size: 32
  eval_batch_size: null # Default: batch_size
  shuffle: true
  drop_last: false
  workers: auto # None on a CPU. On a GPU, some if a Dataset is slow and they change no batch.
  collate: null
  inputs: 1 # How many parts of a sample are inputs: 2 for (a, b, target).
  pack: auto # Whether a transformer skips its padding.
  shard: auto # With several processes. own: the data shards itself. never: each reads it all.
  seeding: batch # sample: a Dataset's random draws don't depend on the batch size or the processes.
trainer:
  epochs: 20 # The budget is epochs or steps. Setting one clears the other.
  steps: null
  accumulate: 1
  micro_batch: auto # The most rows in a pass. auto halves that when memory runs out.
  clip_norm: null
  device: auto
  threads: auto
  precision: fp32
  tf32: null # Default: as torch has it, or your code sets it.
  channels_last: auto
  compile: false
  devices: 1
  strategy: ddp
  profile: false
  overfit_batches: null # Train and validate on the first few batches.
  limit_train_batches: null # Use so many batches of each epoch or, below 1, that share.
  limit_val_batches: null # 0 leaves the split out.
  limit_test_batches: null
  batch_per_process: false # Whether your DataLoader's batch size is that of each process.
  recompute: [] # Patterns of modules that run again in the backward pass, to save memory.
  cache_frozen: auto # Computes the output of a frozen leading part once for each row. Or false.
monitor:
  metric: val/loss
  mode: auto
hooks: # unit: epoch, step, minute or never. null switches a hook off.
  evaluate: { every: 1, unit: epoch, start: null, batches: null }
  log: { every: 50, unit: step, start: null, grad_norm: false }
  checkpoint: { every: 1, unit: epoch, start: null, keep: 2, best: 1 }
  early_stop: { patience: null, min_delta: 0.0, baseline: null }
  summary: { depth: 3 }
  worst: { rows: 12 } # The worst-predicted validation rows, for the report.
  baselines: { linear: false, boosted: false } # Fitted and scored on the same splits.
callbacks: {} # name: {_target_: ...}, for a task that calls them, as task=lightning does.
sweep:
  dir: null
  sampler: grid # auto, random, tpe
  budget: null # How many full trainings' worth of steps to spend.
  trials: null # How many settings to try.
  minutes: null # After this long, no new setting starts.
  trial_minutes: null # A trial that takes longer is stopped, and fails alone.
  seed: 0 # The sampler's.
  pruner: null # asha, median
  grace: 1 # Evaluations before a trial can be paused.
  seeds: 1 # auto repeats the settings until one leads, or they tie.
  max_seeds: 10 # The most that auto gives a setting.
  margin: 0 # For auto: settings that differ by less tie.
  objectives: [] # Metrics, parameters, macs or seconds, to find the settings that nothing beats.
  folds: 1
  jobs: auto
  fail_fast: false
  params: {}
  paired: []
  exclude: []
facts: # Filled in once the data is read. Readers and plug-ins may add more.
  task: null
  rare_positive: null
  input_shape: null
  features: null
  outputs: null
  target_mean: null
  target_std: null
  target_transform: null
  class_weights: null
  total_steps: null
