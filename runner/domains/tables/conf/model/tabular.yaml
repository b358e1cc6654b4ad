# @package _global_
# An ensemble for tables, with its own optimizer, schedule, budget and batch size
defaults:
  - override /optimizer: soap
  - override /scheduler: cosine

model:
  _target_: runner.domains.tables.model.Tabular
  features: ${facts.features}
  outputs: ${facts.outputs}
  varying: ${facts.tabular.varying} # How many features it reads.
  numbers: ${facts.tabular.numbers} # How many of them get an embedding.
  members: ${facts.tabular.members}
  hidden: [96, 96, 96]
  embedding: ${facts.tabular.embedding}
  bins: 32
  frequencies: 8
  dropout: ${facts.tabular.dropout}
  number_dropout: ${facts.tabular.number_dropout}
  flag_dropout: ${facts.tabular.flag_dropout}
  plain: ${facts.tabular.plain} # The share of members without embeddings.
  softmax: ${facts.tabular.softmax}
optimizer:
  _target_: runner.optim.soap.SOAP # So that these settings go if another optimizer is chosen.
  lr: 2e-2
  weight_decay: 0.08
  l2: ${facts.tabular.l2}
  gentle_steps: ${facts.tabular.gentle_steps}
  average: 0.98
scheduler:
  _target_: runner.optim.schedulers.Cosine
  warmup: ${facts.tabular.warmup}
split:
  val: 0.1
loader:
  batch_size: ${facts.tabular.batch_size} # The members share it out.
  eval_batch_size: 512
trainer:
  steps: ${facts.tabular.steps}
hooks:
  evaluate:
    every: ${facts.tabular.evaluate_every}
    start: ${facts.tabular.evaluate_from}
    unit: step
  checkpoint: { every: 250, unit: step }
  baselines: { linear: true, boosted: true }
