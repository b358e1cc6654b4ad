# The public names of runner 0.1.0, from surface.py. Never edit this.
names:
  runner.BatchResult: (loss, count=None, output=None, target=None, weight=None, extras=None, values=None,
    summed=False)
  runner.Counter.every_n_epochs: (self, n)
  runner.Counter.every_n_steps: (self, n)
  runner.Counter.reset: (self)
  runner.Counter.start_at: (self, *, epoch=None, step=None)
  runner.Hook: (schedule=None)
  runner.Hook.due_at_end: 'False'
  runner.Hook.load_state_dict: (self, state)
  runner.Hook.main_process_only: 'False'
  runner.Hook.on_artefact: (self, trainer, name, artefact)
  runner.Hook.on_due: (self, trainer)
  runner.Hook.on_epoch_end: (self, trainer)
  runner.Hook.on_epoch_start: (self, trainer)
  runner.Hook.on_evaluation_end: (self, trainer, metrics)
  runner.Hook.on_evaluation_start: (self, trainer)
  runner.Hook.on_metrics: (self, trainer, row)
  runner.Hook.on_step_end: (self, trainer)
  runner.Hook.on_step_start: (self, trainer)
  runner.Hook.on_train_end: (self, trainer)
  runner.Hook.on_train_start: (self, trainer)
  runner.Hook.stage: '''<REPORT>'''
  runner.Hook.state_dict: (self)
  runner.Schedule: (every=1, unit='epoch', start=None)
  runner.ScheduledOptimizer: (optimizer, scheduler=None, unit='step', clip_norm=None)
  runner.Stage: class
  runner.Stage.CHECKPOINT: '''<CHECKPOINT>'''
  runner.Stage.DECIDE: '''<DECIDE>'''
  runner.Stage.EVALUATE: '''<EVALUATE>'''
  runner.Stage.REPORT: '''<REPORT>'''
  runner.Task: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None, ignore_index=None)
  runner.Task.evaluate_batch: (self, model, batch)
  runner.Task.fit_batch: (self, model, batch)
  runner.Task.load_state_dict: (self, state)
  runner.Task.predict: (self, output)
  runner.Task.state_dict: (self)
  runner.Trainer: (model, *, task=None, optimizer=None, scheduler=None, scheduler_unit='step', evaluators=[],
    hooks=[], monitor='val/loss', seed=0, accumulate=1, clip_norm=None, device='auto', precision='fp32',
    compile=False, frozen=[], ranks=None, run=None, classes=None)
  runner.Trainer.evaluate: (self, data, *, split='val', **loading)
  runner.Trainer.fit: (self, train, val=None, *, epochs=None, steps=None, resume=None, **loading)
  runner.Trainer.publish: (self, name, artefact)
  runner.Trainer.record: (self, values)
  runner.Trainer.state_dict: (self)
  runner.Trainer.stop: (self, status='early_stopped')
  runner.data.array_data.ArrayData: (fields, *, transform=None, augment=None)
  runner.data.bundled.diabetes: (split=None)
  runner.display.graph.render_graph: (graph, depth=3)
  runner.display.graph.to_mermaid: (graph, depth=3)
  runner.evaluate: (run, overrides=[], *, split=None, weights=None, config_dir=None, quiet=False, stored_code=False,
    threshold=None)
  runner.evaluators.AveragePrecision: (bins=None, prefix='', ignore_index=-100)
  runner.evaluators.CTCEditDistance: (blank=0, prefix='')
  runner.evaluators.Chunk: (labels=None, prefix='', ignore_index=-100)
  runner.evaluators.ClassificationError: (top_k=1, threshold=0.5, prefix='', ignore_index=-100)
  runner.evaluators.ConfusionMatrix: (threshold=0.5, max_classes=100, prefix='', ignore_index=-100)
  runner.evaluators.Evaluator: (prefix='')
  runner.evaluators.Evaluator.add: (self, **amounts)
  runner.evaluators.Evaluator.artefacts: (self)
  runner.evaluators.Evaluator.compute: (self)
  runner.evaluators.Evaluator.keywords: '[]'
  runner.evaluators.Evaluator.load_state_dict: (self, state)
  runner.evaluators.Evaluator.merge: (self, other)
  runner.evaluators.Evaluator.needs: '''raw'''
  runner.evaluators.Evaluator.reset: (self)
  runner.evaluators.Evaluator.state_dict: (self)
  runner.evaluators.Evaluator.sums: '[]'
  runner.evaluators.Evaluator.update: (self, output, target, weight=None)
  runner.evaluators.IoU: (positive_label=None, threshold=0.5, class_axis=None, prefix='', ignore_index=-100)
  runner.evaluators.LastColumnAUC: (bins=None, prefix='', ignore_index=-100)
  runner.evaluators.LastColumnSum: (prefix='')
  runner.evaluators.Perplexity: (prefix='', ignore_index=-100)
  runner.evaluators.PrecisionRecall: (positive_label=None, threshold=0.5, convention='sklearn', prefix='',
    ignore_index=-100)
  runner.evaluators.Regression: (prefix='')
  runner.evaluators.Sum: (of='output', prefix='')
  runner.evaluators.TextMatch: (tokenize='13a', prefix='')
  runner.evaluators.TorchMetric: (metric, name=None, needs='probabilities', direction='auto', values=None,
    prefix='', **arguments)
  runner.explain: (run, overrides=[], *, by=[], label=None, repeats=None, split=None, weights=None, quiet=False,
    stored_code=False)
  runner.export: (run, output, overrides=[], *, format=None, predictions=False, raw=False, adapter=False,
    weights=None, quiet=False, stored_code=False, threshold=None)
  runner.graph.summarize: (model, forward, samples, listener=None)
  runner.graph.summarize_call: (model, /, *args, **kwargs)
  runner.graph.untouched: (model, *others)
  runner.hooks.Checkpoint: (folder, schedule=None, keep=2, extra=None, after_saving=None, best=1)
  runner.hooks.Checkpoint.latest: (self, ranks=None)
  runner.hooks.EarlyStop: (patience=None, min_delta=0.0, baseline=None)
  runner.hooks.Evaluate: (schedule=None, batches=None)
  runner.hooks.Log: (schedule=None, grad_norm=False)
  runner.hooks.worst.worst_rows: (model, task, data, count=12, *, classes=None, origins=None, batch_size=32,
    most=4096, seed=0, scored=None)
  runner.load: (run, overrides=[], *, weights=None, stored_code=True, quiet=False, threshold=None)
  runner.predict: (run, source, output, overrides=[], *, weights=None, quiet=False, stored_code=False,
    threshold=None)
  runner.rerun: (run, overrides=[], *, config_dir=None, quiet=False)
  runner.resume: (run, overrides=[], *, config_dir=None, quiet=False, stored_code=False)
  runner.sweep.launchers.Launcher.close: (self)
  runner.sweep.launchers.Launcher.start: (self, order)
  runner.sweep.launchers.Launcher.stop: (self)
  runner.sweep.resume: (sweep, overrides=[], *, quiet=False)
  runner.sweep.run: (overrides=[], *, config_dir=None, config_name=None, quiet=False)
  runner.tasks.BatchResult: (loss, count=None, output=None, target=None, weight=None, extras=None, values=None,
    summed=False)
  runner.tasks.Classification: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None,
    ignore_index=None, class_axis=None, shift_labels=None)
  runner.tasks.EMA: (decay=0.999)
  runner.tasks.Regression: (loss=None, mean=None, std=None, **options)
  runner.tasks.Task: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None, ignore_index=None)
  runner.train: (overrides=[], *, config_dir=None, config_name=None, quiet=False)
bases:
  runner.evaluators.AveragePrecision: runner.evaluators.Evaluator
  runner.evaluators.CTCEditDistance: runner.evaluators.Evaluator
  runner.evaluators.Chunk: runner.evaluators.Evaluator
  runner.evaluators.ClassificationError: runner.evaluators.Evaluator
  runner.evaluators.ConfusionMatrix: runner.evaluators.Evaluator
  runner.evaluators.IoU: runner.evaluators.Evaluator
  runner.evaluators.LastColumnAUC: runner.evaluators.Evaluator
  runner.evaluators.LastColumnSum: runner.evaluators.Evaluator
  runner.evaluators.Perplexity: runner.evaluators.Evaluator
  runner.evaluators.PrecisionRecall: runner.evaluators.Evaluator
  runner.evaluators.Regression: runner.evaluators.Evaluator
  runner.evaluators.Sum: runner.evaluators.Evaluator
  runner.evaluators.TextMatch: runner.evaluators.Evaluator
  runner.evaluators.TorchMetric: runner.evaluators.Evaluator
  runner.hooks.Checkpoint: runner.Hook
  runner.hooks.EarlyStop: runner.Hook
  runner.hooks.Evaluate: runner.Hook
  runner.hooks.Log: runner.Hook
  runner.tasks.Classification: runner.Task runner.tasks.Task
  runner.tasks.Regression: runner.Task runner.tasks.Task
commands:
  runner: {--version: flag false, --install-completion: flag null, --show-completion: flag null}
  train: {argument 1: null..., --multirun: flag false, -m: flag false, --dry-run: flag false, --cfg: 'null',
    -c: 'null', --resolve: flag false, --config-dir: null..., -cd: null..., --config-path: null..., --config-name: 'null',
    -cn: 'null', --json: flag false, --debug: flag false, --import: null...}
  resume: {argument 1: required, argument 2: null..., --config-dir: null..., -cd: null..., --config-path: null...,
    --json: flag false, --debug: flag false, --import: null..., --stored-code: flag false}
  rerun: {argument 1: required, argument 2: null..., --config-dir: null..., -cd: null..., --config-path: null...,
    --json: flag false, --debug: flag false, --import: null...}
  sweep: {argument 1: null..., --dry-run: flag false, --multirun: flag false, -m: flag false, --config-dir: null...,
    -cd: null..., --config-path: null..., --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag
      false, --import: null...}
  eval: {argument 1: required, argument 2: null..., --split: 'null', --weights: 'null', --config-dir: null...,
    -cd: null..., --config-path: null..., --json: flag false, --debug: flag false, --import: null...,
    --stored-code: flag false, --threshold: 'null'}
  explain: {argument 1: required, argument 2: null..., --by: null..., --label: 'null', --repeats: 'null',
    --split: 'null', --weights: 'null', --config-dir: null..., -cd: null..., --config-path: null..., --json: flag
      false, --debug: flag false, --import: null..., --stored-code: flag false}
  predict: {argument 1: required, argument 2: required, argument 3: null..., --output: required, -o: required,
    --weights: 'null', --config-dir: null..., -cd: null..., --config-path: null..., --json: flag false,
    --debug: flag false, --import: null..., --stored-code: flag false, --threshold: 'null'}
  export: {argument 1: required, argument 2: null..., --format: 'null', --output: 'null', -o: 'null',
    --predictions: flag false, --raw: flag false, --adapter: flag false, --weights: 'null', --config-dir: null...,
    -cd: null..., --config-path: null..., --json: flag false, --debug: flag false, --import: null...,
    --stored-code: flag false, --threshold: 'null'}
  init: {argument 1: '"."', --json: flag false, --debug: flag false}
  summary: {argument 1: null..., --depth: 'null', --format: '"table"', --config-dir: null..., -cd: null...,
    --config-path: null..., --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag false,
    --import: null...}
  config: {argument 1: null..., --options: flag false, --resolve: flag false, --cfg: '"job"', --config-dir: null...,
    -cd: null..., --config-path: null..., --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag
      false, --import: null...}
  ls: {argument 1: null..., --status: null..., --where: null..., --filter: null..., -w: null..., --sort: '"age"',
    -s: '"age"', --reverse: flag false, -r: flag false, --limit: 'null', -n: 'null', --trials: flag false,
    --json: flag false, --debug: flag false}
  show: {argument 1: '"last"', --metric: null..., -m: null..., --follow: flag false, -f: flag false, --depth: '3',
    --top: '20', --markdown: flag false, --latex: flag false, --json: flag false, --debug: flag false}
  compare: {argument 1: required..., --metric: null..., -m: null..., --group-by: null..., -g: null...,
    --markdown: flag false, --latex: flag false, --csv: flag false, --json: flag false, --debug: flag
      false}
  report: {argument 1: required..., --output: '"report.html"', -o: '"report.html"', --title: 'null', --top: '10',
    --group-by: null..., -g: null..., --json: flag false, --debug: flag false}
  plot: {argument 1: required..., --output: '"figure.pdf"', -o: '"figure.pdf"', --metric: null..., -m: null...,
    --group-by: null..., -g: null..., --band: '"ci"', --x: '"step"', --log: flag null, --linear: flag
      null, --label: null..., --title: 'null', --size: 'null', --top: '8', --json: flag false, --debug: flag
      false}
  tag: {argument 1: required..., --remove: flag false, --json: flag false, --debug: flag false}
  note: {argument 1: required, argument 2: 'null', --json: flag false, --debug: flag false}
  rm: {argument 1: null..., --status: null..., --checkpoints: flag false, --yes: flag false, -y: flag
      false, --json: flag false, --debug: flag false}
  cache: {--prune: flag false, --json: flag false, --debug: flag false}
config:
  seed: 0
  imports: []
  run.dir: null
  run.name: null
  run.tags: []
  run.note: null
  model.features: '${facts.features}'
  model.outputs: '${facts.outputs}'
  model.hidden: [64]
  model.dropout: 0.0
  data.split: '${split}'
  split.val: 0.2
  split.test: 0.0
  split.seed: 0
  split.folds: 1
  split.fold: 0
  loader.batch_size: 32
  loader.eval_batch_size: null
  loader.shuffle: true
  loader.drop_last: false
  loader.workers: 0
  loader.collate: null
  loader.inputs: 1
  loader.pack: auto
  loader.shard: auto
  task._target_: runner.tasks.Classification
  task.loss._target_: torch.nn.CrossEntropyLoss
  task.loss.label_smoothing: 0.0
  task.loss.weight: null
  task.val_loss: null
  task.evaluate_training: false
  task.ema: null
  optimizer._target_: torch.optim.AdamW
  optimizer.lr: 0.001
  optimizer.betas: [0.9, 0.999]
  optimizer.eps: 1.0e-08
  optimizer.weight_decay: 0.01
  optimizers: null
  scheduler: null
  trainer.epochs: 20
  trainer.steps: null
  trainer.accumulate: 1
  trainer.clip_norm: null
  trainer.device: auto
  trainer.threads: auto
  trainer.precision: fp32
  trainer.tf32: false
  trainer.channels_last: auto
  trainer.compile: false
  trainer.devices: 1
  trainer.strategy: ddp
  trainer.profile: false
  trainer.overfit_batches: null
  trainer.recompute: []
  monitor.metric: val/loss
  monitor.mode: auto
  evaluators.classification_error.top_k: 1
  evaluators.classification_error.threshold: 0.5
  evaluators.classification_error.prefix: ''
  evaluators.classification_error.ignore_index: -100
  hooks.evaluate.every: 1
  hooks.evaluate.unit: epoch
  hooks.evaluate.start: null
  hooks.evaluate.batches: null
  hooks.log.every: 50
  hooks.log.unit: step
  hooks.log.start: null
  hooks.log.grad_norm: false
  hooks.checkpoint.every: 1
  hooks.checkpoint.unit: epoch
  hooks.checkpoint.start: null
  hooks.checkpoint.keep: 2
  hooks.checkpoint.best: 1
  hooks.early_stop.patience: null
  hooks.early_stop.min_delta: 0.0
  hooks.early_stop.baseline: null
  hooks.summary.depth: 3
  hooks.worst.rows: 12
  hooks.baselines.linear: false
  hooks.baselines.boosted: false
  loggers: {}
  init_from: null
  init_strict: true
  freeze: []
  sweep.dir: null
  sweep.sampler: grid
  sweep.trials: null
  sweep.minutes: null
  sweep.trial_minutes: null
  sweep.seed: 0
  sweep.pruner: null
  sweep.grace: 1
  sweep.seeds: 1
  sweep.folds: 1
  sweep.jobs: auto
  sweep.fail_fast: false
  sweep.params: {}
  sweep.paired: []
  sweep.exclude: []
  facts.task: null
  facts.input_shape: null
  facts.features: null
  facts.outputs: null
  facts.target_mean: null
  facts.target_std: null
  facts.target_transform: null
  facts.class_weights: null
  facts.longest_answer: null
  facts.tabular: null
  facts.total_steps: null
  launcher.fork: true
  launcher.share_data: true
options:
  model=cnn: {model.input_shape: '${facts.input_shape}', model.channels: [16, 32], model.convolutions: 1,
    model.batch_norm: false, model.hidden: [], model.grid: 8, without: model.features}
  model=crnn: {model.input_shape: '${facts.input_shape}', model.channels: 32, model.hidden: 64, model.dropout: 0.1,
    without: model.features}
  model=gan: {model.shape: '${facts.input_shape}', model.latent: 16, model.width: 128, without: model.dropout
      model.features model.hidden model.outputs}
  model=gpt: {model.vocabulary: '${facts.outputs}', model.context: '${facts.features}', model.width: 64,
    model.depth: 2, model.heads: 4, model.positions: learned, model.qk_norm: false, model.activation: gelu,
    model.zero_init: false, model.tie_head: true, without: model.features model.hidden model.outputs}
  model=hf model.name=a: {model.name: a, model.input_shape: '${facts.input_shape}', model.pretrained: true,
    model.hf_processor: '${model.name}', model.config: {}, model.trust_remote_code: false, model.lora: null,
    model.dtype: null, model.base: null, optimizer.lr: 5.0e-05, trainer.epochs: 3, without: model.dropout
      model.features model.hidden}
  model=mlp: {}
  model=resnet: {model.input_shape: '${facts.input_shape}', model.channels: [16, 32, 64], model.blocks: 1,
    without: model.features model.hidden}
  model=spotter: {model.input_shape: '${facts.input_shape}', model.channels: 32, model.hidden: 128, without: model.dropout
      model.features}
  model=tabular: {model.varying: '${facts.tabular.varying}', model.numbers: '${facts.tabular.numbers}',
    model.members: '${facts.tabular.members}', model.hidden: [96, 96, 96], model.embedding: '${facts.tabular.embedding}',
    model.bins: 32, model.frequencies: 8, model.dropout: '${facts.tabular.dropout}', model.number_dropout: '${facts.tabular.number_dropout}',
    model.flag_dropout: '${facts.tabular.flag_dropout}', model.plain: '${facts.tabular.plain}', model.softmax: '${facts.tabular.softmax}',
    split.val: 0.1, loader.batch_size: '${facts.tabular.batch_size}', loader.eval_batch_size: 512, optimizer.lr: 0.02,
    optimizer.betas: [0.9, 0.95], optimizer.weight_decay: 0.08, optimizer.l2: '${facts.tabular.l2}', optimizer.gentle_steps: '${facts.tabular.gentle_steps}',
    optimizer.average: 0.98, scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: '${facts.tabular.warmup}',
    scheduler.min_lr: 0.0, trainer.epochs: null, trainer.steps: '${facts.tabular.steps}', hooks.evaluate.every: '${facts.tabular.evaluate_every}',
    hooks.evaluate.unit: step, hooks.evaluate.start: '${facts.tabular.evaluate_from}', hooks.checkpoint.every: 250,
    hooks.checkpoint.unit: step, hooks.baselines.linear: true, hooks.baselines.boosted: true, without: optimizer._target_
      optimizer.eps scheduler}
  data=arrays data.path=a: {data.path: a, data.dtype: auto, data.task: '${facts.task}'}
  data=breast_cancer: {evaluators.last_column_auc.bins: null, evaluators.last_column_auc.prefix: '', evaluators.last_column_auc.ignore_index: -100,
    evaluators.precision_recall.positive_label: 1, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: task._target_}
  data=conll data.path=a: {data.path: a, data.val_path: null, data.test_path: null, data.pretrained: '${oc.select:model.hf_processor,null}',
    data.max_length: null, data.word_column: null, data.tag_column: null, data.encoding: null, evaluators.chunk.labels: null,
    evaluators.chunk.prefix: '', evaluators.chunk.ignore_index: -100, without: task._target_}
  data=diabetes: {data._target_: runner.data.bundled.diabetes, task.loss._target_: torch.nn.MSELoss, task.mean: '${facts.target_mean}',
    task.std: '${facts.target_std}', evaluators.regression.prefix: '', without: evaluators.classification_error
      task._target_ task.loss.label_smoothing task.loss.weight}
  data=digit_sequences: {model.input_shape: '${facts.input_shape}', model.channels: 32, model.hidden: 64,
    model.dropout: 0.1, data.strips: 3000, data.shortest: 2, data.longest: 6, task.loss._target_: torch.nn.CTCLoss,
    task.loss.blank: 0, task.loss.zero_infinity: true, evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '',
    without: evaluators.classification_error model.features task._target_ task.loss.label_smoothing task.loss.weight}
  data=digit_sets: {data.strips: 4000, data.length: 4, task.loss._target_: torch.nn.BCEWithLogitsLoss,
    evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: task._target_
      task.loss.label_smoothing task.loss.weight}
  data=digits: {}
  data=fashion_mnist: {data.name: fashion_mnist, data.path: null, data.url: null, data.classes: null,
    data.crop: 0, data.flip: false}
  data=images data.path=a: {data.path: a, data.size: null, data.channels: null, data.resize: null, data.crop_fraction: null,
    data.resample: null, data.mean: null, data.std: null, data.crop: 0, data.flip: false, data.skip_unreadable: false,
    data.pretrained: '${oc.select:model.hf_processor,null}'}
  data=mnist: {data.name: mnist, data.path: null, data.url: null, data.classes: null, data.crop: 0, data.flip: false}
  data=none: {task._target_: runner.Task, trainer.epochs: null, trainer.steps: 1000, evaluators: {}, hooks.evaluate.every: 100,
    hooks.evaluate.unit: step, hooks.checkpoint.every: 500, hooks.checkpoint.unit: step, without: data.split
      evaluators.classification_error task.ema task.evaluate_training task.loss._target_ task.loss.label_smoothing
      task.loss.weight task.val_loss}
  data=table data.path=a data.target=b: {data.path: a, data.target: b, data.val_path: null, data.test_path: null,
    data.task: '${facts.task}', data.positive: null, data.target_transform: null, data.weight: null, data.group: null,
    data.time: null, data.features: null, data.drop: [], data.numeric: [], data.categorical: [], data.date: [],
    data.text: [], data.clip: true, data.max_categories: 100, data.text_features: null, data.pretrained: '${oc.select:model.hf_processor,null}',
    data.max_length: null, data.prompt: null, data.messages: null, data.template: null, data.chat: null,
    data.missing: [], data.missing_target: error, data.unseen_label: error, data.sheet: null, data.header: null,
    data.delimiter: null, data.decimal: null, data.encoding: null, data.date_order: null, data.quoted: true,
    data.skip: [], data.revision: 2}
  data=text data.path=a: {model.vocabulary: '${facts.outputs}', model.context: '${facts.features}', model.width: 64,
    model.depth: 2, model.heads: 4, model.positions: learned, model.qk_norm: false, model.activation: gelu,
    model.zero_init: false, model.tie_head: true, data.path: a, data.context: 64, data.stride: null, data.encoding: null,
    data.pretrained: '${oc.select:model.hf_processor,null}', task.generate: null, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, without: evaluators.classification_error model.features
      model.hidden model.outputs task._target_}
  data=tokens data.path=a: {model.vocabulary: '${facts.outputs}', model.context: '${facts.features}',
    model.width: 64, model.depth: 2, model.heads: 4, model.positions: learned, model.qk_norm: false, model.activation: gelu,
    model.zero_init: false, model.tie_head: true, data.path: a, data.val_path: null, data.test_path: null,
    data.dtype: null, data.vocabulary: null, data.context: 256, data.stride: null, data.pretrained: '${oc.select:model.hf_processor,null}',
    data.pretrained_config: '${oc.select:model.config,null}', task.generate: null, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, without: evaluators.classification_error model.features
      model.hidden model.outputs task._target_}
  task=adversarial: {evaluators: {}, without: evaluators.classification_error task._target_ task.evaluate_training
      task.loss._target_ task.loss.label_smoothing task.loss.weight task.val_loss}
  task=binary: {evaluators.last_column_auc.bins: null, evaluators.last_column_auc.prefix: '', evaluators.last_column_auc.ignore_index: -100,
    evaluators.precision_recall.positive_label: 1, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: task._target_}
  task=causal_lm: {task.tokenizer: '${oc.select:model.hf_processor,null}', task.longest_answer: '${facts.longest_answer}',
    task.generate.max_new_tokens: null, task.generate.do_sample: null, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, evaluators.text_match.tokenize: 13a, evaluators.text_match.prefix: '',
    without: evaluators.classification_error task._target_ task.evaluate_training task.loss.weight}
  task=classification: {}
  task=ctc: {task.loss._target_: torch.nn.CTCLoss, task.loss.blank: 0, task.loss.zero_infinity: true,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error
      task._target_ task.loss.label_smoothing task.loss.weight}
  task=custom: {task._target_: runner.Task, evaluators: {}, without: evaluators.classification_error task.ema
      task.evaluate_training task.loss._target_ task.loss.label_smoothing task.loss.weight task.val_loss}
  task=language: {task.generate: null, evaluators.perplexity.prefix: '', evaluators.perplexity.ignore_index: -100,
    without: evaluators.classification_error task._target_}
  task=lightning: {task.loss_name: null, task.ignore: [], optimizer: null, evaluators: {}, hooks.worst: null,
    without: evaluators.classification_error hooks.worst.rows optimizer._target_ optimizer.betas optimizer.eps
      optimizer.lr optimizer.weight_decay task._target_ task.ema task.evaluate_training task.loss._target_
      task.loss.label_smoothing task.loss.weight task.val_loss}
  task=multilabel: {task.loss._target_: torch.nn.BCEWithLogitsLoss, evaluators.precision_recall.positive_label: null,
    evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn, evaluators.precision_recall.prefix: '',
    evaluators.precision_recall.ignore_index: -100, without: task._target_ task.loss.label_smoothing task.loss.weight}
  task=regression: {task.loss._target_: torch.nn.MSELoss, task.mean: '${facts.target_mean}', task.std: '${facts.target_std}',
    evaluators.regression.prefix: '', without: evaluators.classification_error task._target_ task.loss.label_smoothing
      task.loss.weight}
  task=seq2seq: {task.tokenizer: '${oc.select:model.hf_processor,null}', task.longest_answer: '${facts.longest_answer}',
    task.generate.max_new_tokens: null, task.generate.do_sample: null, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, evaluators.text_match.tokenize: 13a, evaluators.text_match.prefix: '',
    without: evaluators.classification_error task._target_ task.evaluate_training task.loss.weight}
  task=tagging: {evaluators.chunk.labels: null, evaluators.chunk.prefix: '', evaluators.chunk.ignore_index: -100,
    without: task._target_}
  optimizer=adam: {optimizer._target_: torch.optim.Adam, optimizer.weight_decay: 0.0}
  optimizer=adamw: {}
  optimizer=finetune: {optimizer.lr: 5.0e-05}
  optimizer=lbfgs: {optimizer._target_: torch.optim.LBFGS, optimizer.lr: 1.0, optimizer.max_iter: 20,
    optimizer.history_size: 100, optimizer.line_search_fn: strong_wolfe, without: optimizer.betas optimizer.eps
      optimizer.weight_decay}
  optimizer=muon: {optimizer.momentum: 0.95, without: optimizer._target_}
  optimizer=muon_fp32: {optimizer.momentum: 0.95, without: optimizer._target_}
  optimizer=none: {optimizer: null, without: optimizer._target_ optimizer.betas optimizer.eps optimizer.lr
      optimizer.weight_decay}
  optimizer=rmsprop: {optimizer._target_: torch.optim.RMSprop, optimizer.alpha: 0.99, optimizer.momentum: 0.0,
    optimizer.weight_decay: 0.0, without: optimizer.betas optimizer.eps}
  optimizer=sgd: {optimizer._target_: torch.optim.SGD, optimizer.lr: 0.1, optimizer.momentum: 0.0, optimizer.nesterov: false,
    optimizer.weight_decay: 0.0, without: optimizer.betas optimizer.eps}
  optimizer=soap: {optimizer.lr: 0.003, optimizer.betas: [0.9, 0.95], optimizer.l2: 0.0, optimizer.gentle_steps: 0,
    optimizer.average: 0.0, without: optimizer._target_ optimizer.eps}
  scheduler=cosine: {scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.05, scheduler.min_lr: 0.0,
    without: scheduler}
  scheduler=none: {}
  scheduler=one_cycle: {scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.3, scheduler.div_factor: 25.0,
    scheduler.final_div_factor: 10000.0, scheduler.cycle_momentum: true, without: scheduler}
  scheduler=plateau: {scheduler._target_: torch.optim.lr_scheduler.ReduceLROnPlateau, scheduler.factor: 0.1,
    scheduler.patience: 3, scheduler.threshold: 0.0001, scheduler.cooldown: 0, scheduler.min_lr: 0.0,
    without: scheduler}
  scheduler=step: {scheduler._target_: torch.optim.lr_scheduler.StepLR, scheduler.unit: epoch, scheduler.step_size: 10,
    scheduler.gamma: 0.1, without: scheduler}
  launcher=local: {}
  launcher=ray: {launcher.address: null, launcher.cpus: null, launcher.gpus: null, launcher.resources: {},
    launcher.ship: [], launcher.runtime_env: {}, without: launcher.fork launcher.share_data}
  launcher=slurm: {launcher.partition: null, launcher.account: null, launcher.minutes: 60, launcher.cpus: null,
    launcher.gpus: null, launcher.memory_gb: null, launcher.requeues: 20, launcher.warning_seconds: 90,
    launcher.setup: [], launcher.sbatch: {}, launcher.cluster: slurm, without: launcher.fork launcher.share_data}
  'evaluators=[average_precision]': {evaluators.average_precision.bins: null, evaluators.average_precision.prefix: '',
    evaluators.average_precision.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[chunk]': {evaluators.chunk.labels: null, evaluators.chunk.prefix: '', evaluators.chunk.ignore_index: -100,
    without: evaluators.classification_error}
  'evaluators=[classification_error]': {}
  'evaluators=[confusion_matrix]': {evaluators.confusion_matrix.threshold: 0.5, evaluators.confusion_matrix.max_classes: 100,
    evaluators.confusion_matrix.prefix: '', evaluators.confusion_matrix.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[ctc_edit_distance]': {evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '',
    without: evaluators.classification_error}
  'evaluators=[iou]': {evaluators.iou.positive_label: null, evaluators.iou.threshold: 0.5, evaluators.iou.class_axis: null,
    evaluators.iou.prefix: '', evaluators.iou.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[last_column_auc]': {evaluators.last_column_auc.bins: null, evaluators.last_column_auc.prefix: '',
    evaluators.last_column_auc.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[last_column_sum]': {evaluators.last_column_sum.prefix: '', without: evaluators.classification_error}
  'evaluators=[perplexity]': {evaluators.perplexity.prefix: '', evaluators.perplexity.ignore_index: -100,
    without: evaluators.classification_error}
  'evaluators=[precision_recall]': {evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5,
    evaluators.precision_recall.convention: sklearn, evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100,
    without: evaluators.classification_error}
  'evaluators=[regression]': {evaluators.regression.prefix: '', without: evaluators.classification_error}
  'evaluators=[sum]': {evaluators.sum.of: output, evaluators.sum.prefix: '', without: evaluators.classification_error}
  'evaluators=[text_match]': {evaluators.text_match.tokenize: 13a, evaluators.text_match.prefix: '', without: evaluators.classification_error}
  'evaluators=[torchmetrics] evaluators.torchmetrics.metric=a': {evaluators.torchmetrics.metric: a, evaluators.torchmetrics.name: null,
    evaluators.torchmetrics.needs: probabilities, evaluators.torchmetrics.direction: auto, evaluators.torchmetrics.values: null,
    evaluators.torchmetrics.prefix: '', without: evaluators.classification_error}
  hooks=baselines: {hooks.baselines.linear: true, hooks.baselines.boosted: true}
  hooks=default: {}
  hooks=early_stop: {hooks.early_stop.patience: 5}
  hooks=steps: {hooks.evaluate.every: 500, hooks.evaluate.unit: step, hooks.checkpoint.every: 500, hooks.checkpoint.unit: step}
  hooks=timed: {hooks.evaluate.every: 10, hooks.evaluate.unit: minute, hooks.checkpoint.every: 10, hooks.checkpoint.unit: minute}
  'loggers=[csv]': {loggers.csv.file: metrics.csv, without: loggers}
  'loggers=[mlflow]': {loggers.mlflow.tracking_uri: null, loggers.mlflow.experiment: null, loggers.mlflow.tags: null,
    without: loggers}
  'loggers=[tensorboard]': {loggers.tensorboard.dir: null, without: loggers}
  'loggers=[wandb]': {loggers.wandb.project: null, loggers.wandb.entity: null, loggers.wandb.group: null,
    loggers.wandb.tags: null, loggers.wandb.mode: null, without: loggers}
  experiment=digits_ctc: {model.input_shape: '${facts.input_shape}', model.channels: 32, model.hidden: 64,
    model.dropout: 0.1, data.strips: 3000, data.shortest: 2, data.longest: 6, task.loss._target_: torch.nn.CTCLoss,
    task.loss.blank: 0, task.loss.zero_infinity: true, optimizer.lr: 0.005, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.05, scheduler.min_lr: 0.0, trainer.epochs: 6, trainer.clip_norm: 5.0, monitor.metric: val/token_error_rate,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error
      model.features scheduler task._target_ task.loss.label_smoothing task.loss.weight}
  experiment=digits_gan: {model.shape: '${facts.input_shape}', model.latent: 16, model.width: 128, split.val: 0,
    loader.batch_size: 64, task.ema: 0.99, optimizer: null, optimizers.generator.match: generator.*, optimizers.generator._target_: torch.optim.Adam,
    optimizers.generator.lr: 0.001, optimizers.generator.betas: [0.5, 0.99], optimizers.discriminator.match: discriminator.*,
    optimizers.discriminator._target_: torch.optim.Adam, optimizers.discriminator.lr: 0.002, optimizers.discriminator.betas: [
      0.5, 0.99], trainer.epochs: 80, monitor.metric: samples/score, monitor.mode: max, evaluators: {},
    hooks.checkpoint.every: 5, hooks.samples.every: 5, hooks.samples.unit: epoch, hooks.samples.count: 64,
    without: evaluators.classification_error model.dropout model.features model.hidden model.outputs optimizer._target_
      optimizer.betas optimizer.eps optimizer.lr optimizer.weight_decay optimizers task._target_ task.evaluate_training
      task.loss._target_ task.loss.label_smoothing task.loss.weight task.val_loss}
  experiment=digits_multilabel: {model.input_shape: '${facts.input_shape}', model.channels: 32, model.hidden: 128,
    data.strips: 4000, data.length: 4, task.loss._target_: torch.nn.BCEWithLogitsLoss, optimizer.lr: 0.005,
    scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.05, scheduler.min_lr: 0.0, trainer.epochs: 8,
    monitor.metric: val/micro_f1, evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5,
    evaluators.precision_recall.convention: sklearn, evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100,
    without: model.dropout model.features scheduler task._target_ task.loss.label_smoothing task.loss.weight}
  experiment=fashion_cnn: {model.input_shape: '${facts.input_shape}', model.channels: [32, 32, 64], model.convolutions: [
      1, 2, 2], model.batch_norm: true, model.hidden: [128], model.dropout: 0.1, model.grid: 8, data.name: fashion_mnist,
    data.path: null, data.url: null, data.classes: null, data.crop: 0, data.flip: true, split.val: 0.1,
    loader.batch_size: 64, task.loss.label_smoothing: 0.1, optimizer.lr: 0.003, optimizer.weight_decay: 0.1,
    scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.15, scheduler.min_lr: 0.0, trainer.epochs: 12,
    monitor.metric: val/accuracy, without: model.features scheduler}
  experiment=fashion_mlp: {model.hidden: [256, 128, 100], model.dropout: 0.1, data.name: fashion_mnist,
    data.path: null, data.url: null, data.classes: null, data.crop: 0, data.flip: false, split.val: 0.1,
    loader.batch_size: 128, task.loss.label_smoothing: 0.1, optimizer.lr: 0.002, optimizer.weight_decay: 0.05,
    scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.05, scheduler.min_lr: 0.0, monitor.metric: val/accuracy,
    without: scheduler}
  experiment=shakespeare data.path=a: {model.vocabulary: '${facts.outputs}', model.context: '${facts.features}',
    model.width: 64, model.depth: 2, model.heads: 2, model.positions: rotary, model.qk_norm: true, model.activation: relu2,
    model.zero_init: true, model.tie_head: false, data.path: a, data.context: 64, data.stride: 1, data.encoding: null,
    data.pretrained: '${oc.select:model.hf_processor,null}', split.val: 0.1, loader.batch_size: 16, loader.eval_batch_size: 64,
    task.generate.max_new_tokens: 300, task.generate.temperature: 0.8, optimizer.lr: 0.007, optimizer.weight_decay: 0.1,
    optimizer.momentum: 0.9, optimizer.betas: [0.9, 0.95], scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.02, scheduler.min_lr: 0.0, trainer.epochs: null, trainer.steps: 600, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, hooks.evaluate.every: 1000, hooks.evaluate.unit: step, hooks.checkpoint.every: 1000,
    hooks.checkpoint.unit: step, without: evaluators.classification_error model.features model.hidden
      model.outputs optimizer._target_ scheduler task._target_}
spellings:
  trainer.precision: {'16': fp16, '32': fp32, bf16-mixed: bf16, fp16: fp16}
  hooks.log.unit: {epoch: epoch, epochs: epoch, minute: minute, minutes: minute, never: never, steps: step}
  loader.shuffle: {'0': false, '1': true, 'True': true, 'no': false, 'on': true, 'yes': true}
  trainer.epochs: {'3.0': 3}
  trainer.clip_norm: {'2': 2, none: null}
  trainer.threads: {}
  trainer.channels_last: {'false': false, 'yes': true}
  trainer.strategy: {}
  optimizer.lr: {'0': 0}
  monitor.mode: {min: min}
  sweep.sampler: {random: random}
  sweep.pruner: {asha: asha, none: null}
  run.name: {'1.5': '1.5', '7': '7'}
  freeze: {'0': ['0'], head: [head], 'null': []}
  hooks.summary: {'false': null, 'null': null}
hydra:
  hydra.run.dir: run.dir
  hydra.job.name: run.name
  hydra.sweep.dir: sweep.dir
trainer:
  status: finished
  run.id: <str>
  run.name: mlp-table
  run.folder: <Path>
  run.config: <dict>
  ranks.is_main: true
  ranks.rank: 0
  ranks.size: 1
  monitor.metric: val/loss
  monitor.mode: min
  task.counter.fraction: 1.0
  counter.step: 4
  counter.epoch: 2
  counter.step_in_epoch: 0
  counter.next_step: 5
  counter.next_epoch: 3
  counter.total_steps: 4
  counter.total_epochs: 2
  counter.fraction: 1.0
  counter.is_first_step: false
  counter.is_last_step: false
  counter.is_first_epoch: false
  counter.is_last_epoch: false
  counter.is_first_step_of_epoch: true
  counter.is_last_step_of_epoch: false
  counter.epoch_ended: true
  counter.finished: true
outcomes:
  train data=table data.path=rows.csv data.target=y trainer.epochs=1 run.dir=a +hooks.probe._target_=probe.Probe --json: {
    exit: 0, keys: best best.metric best.step best.value dir epochs error format metrics metrics.lr metrics.train/loss
      metrics.val/accuracy metrics.val/error metrics.val/loss status steps}
  resume a trainer.epochs=2 --json: {exit: 0, keys: best best.metric best.step best.value dir epochs error
      format metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error metrics.val/loss
      status steps}
  train trainer.steps=1 run.dir=b --json: {exit: 0, keys: best best.metric best.step best.value dir epochs
      error format metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error metrics.val/loss
      status steps}
  train data=arrays data.path=rows.npz trainer.steps=1 run.dir=c --json: {exit: 0, keys: best best.metric
      best.step best.value dir epochs error format metrics metrics.lr metrics.train/loss metrics.val/accuracy
      metrics.val/error metrics.val/loss status steps}
  train --dry-run --json: {exit: 0, keys: best best.metric best.step best.value dir epochs error format
      metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error metrics.val/loss status
      steps}
  eval a --json: {exit: 0, keys: best best.metric best.step best.value dir epochs error format metrics
      metrics.val/accuracy metrics.val/error metrics.val/loss status steps}
  predict a rows.csv -o out.csv --json: {exit: 0, keys: columns dir format output rows step threshold
      weights}
  export a -o model.pt2 --json: {exit: 0, keys: classes dir format inputs inputs.dtype inputs.name inputs.shape
      output outputs outputs.dtype outputs.name outputs.shape preprocessing preprocessing.columns preprocessing.columns.mean
      preprocessing.columns.name preprocessing.columns.start preprocessing.columns.std preprocessing.columns.type
      preprocessing.columns.values preprocessing.columns.width preprocessing.dialect.date_order preprocessing.dialect.decimal
      preprocessing.dialect.delimiter preprocessing.dialect.encoding preprocessing.dialect.header preprocessing.dialect.missing
      preprocessing.dialect.quoted preprocessing.dialect.sheet preprocessing.dialect.skip preprocessing.features
      preprocessing.format preprocessing.header preprocessing.keys preprocessing.kind preprocessing.methods.categorical
      preprocessing.methods.numeric preprocessing.profiles.kind preprocessing.profiles.kind.blank preprocessing.profiles.kind.other
      preprocessing.profiles.x preprocessing.profiles.x.blank preprocessing.profiles.x.other preprocessing.target
      preprocessing.target_encoding.classes preprocessing.target_encoding.dtype preprocessing.target_encoding.mean
      preprocessing.target_encoding.missing_target preprocessing.target_encoding.std preprocessing.target_encoding.task
      preprocessing.target_encoding.unseen_label preprocessing.target_encoding.weight preprocessing.units
      run step targets task weights}
  summary a --json: {exit: 0, keys: format layers macs nodes nodes.attribute nodes.calls nodes.class nodes.id
      nodes.macs nodes.name nodes.not_counted nodes.output_shapes nodes.parameters nodes.parent nodes.path
      nodes.scope nodes.shared_parameters nodes.total_calls nodes.type not_counted operators parameters
      samples total_layers total_operators trainable unused}
  ls a --json: {exit: 0, keys: best best.metric best.step best.value code code.digest code.step created
      dir epochs error id kind metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error
      metrics.val/loss name notes settings status steps}
  show a --json: {exit: 0, keys: artefacts artefacts.data/Columns.columns artefacts.data/Columns.format
      artefacts.data/Columns.kind artefacts.data/Columns.name artefacts.data/Columns.rows artefacts.val/worst
      artefacts.val/worst.columns artefacts.val/worst.format artefacts.val/worst.kind artefacts.val/worst.name
      artefacts.val/worst.quiet artefacts.val/worst.rows artefacts.val/worst.step artefacts.val/worst.values
      artefacts.val/worst.values.kind artefacts.val/worst.values.x best best.metric best.step best.value
      code code.digest code.step curves curves.lr curves.lr.step curves.lr.value curves.train/loss curves.train/loss.step
      curves.train/loss.value curves.val/accuracy curves.val/accuracy.step curves.val/accuracy.value curves.val/error
      curves.val/error.step curves.val/error.value curves.val/loss curves.val/loss.step curves.val/loss.value
      dir epochs error format graph id metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error
      metrics.val/loss name notes settings status steps}
  compare a b --json: {exit: 0, keys: at_best at_best.val/accuracy at_best.val/error at_best.val/loss
      best best.train/loss best.val/accuracy best.val/error best.val/loss choices metrics metrics.train/loss
      metrics.val/accuracy metrics.val/error metrics.val/loss runs runs.best runs.best.metric runs.best.step
      runs.best.value runs.code runs.code.digest runs.code.step runs.dir runs.epochs runs.error runs.id
      runs.metrics runs.metrics.lr runs.metrics.train/loss runs.metrics.val/accuracy runs.metrics.val/error
      runs.metrics.val/loss runs.name runs.note runs.notes runs.status runs.steps runs.tags settings warnings}
  report a -o report.html --json: {exit: 0, keys: file notes runs statistics sweeps warnings}
  init new --json: {exit: 0, keys: dir files format}
  'sweep seed=1,2 trainer.steps=1 sweep.dir=s sweep.jobs=1 --json': {exit: 0, keys: bases bases.code bases.code_files.new/my_data.py
      bases.code_files.new/my_model.py bases.code_files.probe.py bases.data_files bases.environment best
      best.command best.dir best.overrides best.params best.params.seed best.setting best.trial best.value
      caveats config_files config_files._base_.copy config_files._base_.digest config_files._base_.source
      config_files.data/digits.copy config_files.data/digits.digest config_files.data/digits.source config_files.evaluators/classification_error.copy
      config_files.evaluators/classification_error.digest config_files.evaluators/classification_error.source
      config_files.hooks/default.copy config_files.hooks/default.digest config_files.hooks/default.source
      config_files.launcher/local.copy config_files.launcher/local.digest config_files.launcher/local.source
      config_files.model/mlp.copy config_files.model/mlp.digest config_files.model/mlp.source config_files.optimizer/adamw.copy
      config_files.optimizer/adamw.digest config_files.optimizer/adamw.source config_files.scheduler/none.copy
      config_files.scheduler/none.digest config_files.scheduler/none.source config_files.task/classification.copy
      config_files.task/classification.digest config_files.task/classification.source created defaults
      dir format id importance metric mode name request request.overrides request.space sampler seconds
      settings settings.mean settings.number settings.overrides settings.params settings.params.seed settings.spread
      settings.status settings.trials statistics statistics.caveats statistics.conclusions statistics.group_by
      statistics.groups statistics.groups.left_out statistics.groups.metrics statistics.groups.metrics.train/loss
      statistics.groups.metrics.train/loss.difference statistics.groups.metrics.train/loss.difference.interval
      statistics.groups.metrics.train/loss.difference.mean statistics.groups.metrics.train/loss.difference.over
      statistics.groups.metrics.train/loss.difference.p statistics.groups.metrics.train/loss.difference.p_adjusted
      statistics.groups.metrics.train/loss.difference.paired statistics.groups.metrics.train/loss.difference.verdict
      statistics.groups.metrics.train/loss.interval statistics.groups.metrics.train/loss.mean statistics.groups.metrics.train/loss.n
      statistics.groups.metrics.train/loss.sd statistics.groups.metrics.val/accuracy statistics.groups.metrics.val/accuracy.difference
      statistics.groups.metrics.val/accuracy.difference.interval statistics.groups.metrics.val/accuracy.difference.mean
      statistics.groups.metrics.val/accuracy.difference.over statistics.groups.metrics.val/accuracy.difference.p
      statistics.groups.metrics.val/accuracy.difference.p_adjusted statistics.groups.metrics.val/accuracy.difference.paired
      statistics.groups.metrics.val/accuracy.difference.verdict statistics.groups.metrics.val/accuracy.interval
      statistics.groups.metrics.val/accuracy.mean statistics.groups.metrics.val/accuracy.n statistics.groups.metrics.val/accuracy.sd
      statistics.groups.metrics.val/error statistics.groups.metrics.val/error.difference statistics.groups.metrics.val/error.difference.interval
      statistics.groups.metrics.val/error.difference.mean statistics.groups.metrics.val/error.difference.over
      statistics.groups.metrics.val/error.difference.p statistics.groups.metrics.val/error.difference.p_adjusted
      statistics.groups.metrics.val/error.difference.paired statistics.groups.metrics.val/error.difference.verdict
      statistics.groups.metrics.val/error.interval statistics.groups.metrics.val/error.mean statistics.groups.metrics.val/error.n
      statistics.groups.metrics.val/error.sd statistics.groups.metrics.val/loss statistics.groups.metrics.val/loss.difference
      statistics.groups.metrics.val/loss.difference.interval statistics.groups.metrics.val/loss.difference.mean
      statistics.groups.metrics.val/loss.difference.over statistics.groups.metrics.val/loss.difference.p
      statistics.groups.metrics.val/loss.difference.p_adjusted statistics.groups.metrics.val/loss.difference.paired
      statistics.groups.metrics.val/loss.difference.verdict statistics.groups.metrics.val/loss.interval
      statistics.groups.metrics.val/loss.mean statistics.groups.metrics.val/loss.n statistics.groups.metrics.val/loss.sd
      statistics.groups.runs statistics.groups.settings statistics.leader statistics.leader.train/loss
      statistics.leader.val/accuracy statistics.leader.val/error statistics.leader.val/loss statistics.level
      status trials trials.bases trials.details trials.dir trials.epochs trials.error trials.number trials.overrides
      trials.params trials.params.seed trials.seconds trials.setting trials.status trials.steps trials.threads
      trials.value workdir workdir.holds workdir.path}
  show s --json: {exit: 0, keys: bases bases.code bases.code_files.new/my_data.py bases.code_files.new/my_model.py
      bases.code_files.probe.py bases.data_files bases.environment best best.command best.dir best.overrides
      best.params best.params.seed best.setting best.trial best.value caveats config_files config_files._base_.copy
      config_files._base_.digest config_files._base_.source config_files.data/digits.copy config_files.data/digits.digest
      config_files.data/digits.source config_files.evaluators/classification_error.copy config_files.evaluators/classification_error.digest
      config_files.evaluators/classification_error.source config_files.hooks/default.copy config_files.hooks/default.digest
      config_files.hooks/default.source config_files.launcher/local.copy config_files.launcher/local.digest
      config_files.launcher/local.source config_files.model/mlp.copy config_files.model/mlp.digest config_files.model/mlp.source
      config_files.optimizer/adamw.copy config_files.optimizer/adamw.digest config_files.optimizer/adamw.source
      config_files.scheduler/none.copy config_files.scheduler/none.digest config_files.scheduler/none.source
      config_files.task/classification.copy config_files.task/classification.digest config_files.task/classification.source
      created defaults dir format id importance metric mode name notes request request.overrides request.space
      sampler seconds settings settings.mean settings.number settings.overrides settings.params settings.params.seed
      settings.spread settings.status settings.trials statistics statistics.caveats statistics.conclusions
      statistics.group_by statistics.groups statistics.groups.left_out statistics.groups.metrics statistics.groups.metrics.train/loss
      statistics.groups.metrics.train/loss.difference statistics.groups.metrics.train/loss.difference.interval
      statistics.groups.metrics.train/loss.difference.mean statistics.groups.metrics.train/loss.difference.over
      statistics.groups.metrics.train/loss.difference.p statistics.groups.metrics.train/loss.difference.p_adjusted
      statistics.groups.metrics.train/loss.difference.paired statistics.groups.metrics.train/loss.difference.verdict
      statistics.groups.metrics.train/loss.interval statistics.groups.metrics.train/loss.mean statistics.groups.metrics.train/loss.n
      statistics.groups.metrics.train/loss.sd statistics.groups.metrics.val/accuracy statistics.groups.metrics.val/accuracy.difference
      statistics.groups.metrics.val/accuracy.difference.interval statistics.groups.metrics.val/accuracy.difference.mean
      statistics.groups.metrics.val/accuracy.difference.over statistics.groups.metrics.val/accuracy.difference.p
      statistics.groups.metrics.val/accuracy.difference.p_adjusted statistics.groups.metrics.val/accuracy.difference.paired
      statistics.groups.metrics.val/accuracy.difference.verdict statistics.groups.metrics.val/accuracy.interval
      statistics.groups.metrics.val/accuracy.mean statistics.groups.metrics.val/accuracy.n statistics.groups.metrics.val/accuracy.sd
      statistics.groups.metrics.val/error statistics.groups.metrics.val/error.difference statistics.groups.metrics.val/error.difference.interval
      statistics.groups.metrics.val/error.difference.mean statistics.groups.metrics.val/error.difference.over
      statistics.groups.metrics.val/error.difference.p statistics.groups.metrics.val/error.difference.p_adjusted
      statistics.groups.metrics.val/error.difference.paired statistics.groups.metrics.val/error.difference.verdict
      statistics.groups.metrics.val/error.interval statistics.groups.metrics.val/error.mean statistics.groups.metrics.val/error.n
      statistics.groups.metrics.val/error.sd statistics.groups.metrics.val/loss statistics.groups.metrics.val/loss.difference
      statistics.groups.metrics.val/loss.difference.interval statistics.groups.metrics.val/loss.difference.mean
      statistics.groups.metrics.val/loss.difference.over statistics.groups.metrics.val/loss.difference.p
      statistics.groups.metrics.val/loss.difference.p_adjusted statistics.groups.metrics.val/loss.difference.paired
      statistics.groups.metrics.val/loss.difference.verdict statistics.groups.metrics.val/loss.interval
      statistics.groups.metrics.val/loss.mean statistics.groups.metrics.val/loss.n statistics.groups.metrics.val/loss.sd
      statistics.groups.runs statistics.groups.settings statistics.leader statistics.leader.train/loss
      statistics.leader.val/accuracy statistics.leader.val/error statistics.leader.val/loss statistics.level
      status trials trials.bases trials.details trials.dir trials.epochs trials.error trials.number trials.overrides
      trials.params trials.params.seed trials.seconds trials.setting trials.status trials.steps trials.threads
      trials.value workdir workdir.holds workdir.path}
  train trainer.steps=3 optimizer=sgd optimizer.lr=1e30 run.dir=diverged --json: {exit: 1, keys: best
      dir epochs error format metrics status steps}
  train trainer.epochs=0: {exit: 2, keys: ''}
  train --no-such-flag: {exit: 2, keys: ''}
  show nothing: {exit: 2, keys: ''}
  --debug config: {exit: 0, keys: ''}
  config --cfg job: {exit: 0, keys: ''}
  --version: {exit: 0, keys: ''}
  -h: {exit: 0, keys: ''}
files:
  a/run.json: channels_last choices choices.data choices.evaluators choices.hooks choices.launcher choices.loggers
    choices.model choices.optimizer choices.scheduler choices.task code code.digest code.files code.files.probe.py
    code.folder code.step command config config.data config.data._target_ config.data.categorical config.data.chat
    config.data.clip config.data.date config.data.date_order config.data.decimal config.data.delimiter
    config.data.drop config.data.encoding config.data.features config.data.group config.data.header config.data.max_categories
    config.data.max_length config.data.messages config.data.missing config.data.missing_target config.data.numeric
    config.data.path config.data.positive config.data.pretrained config.data.prompt config.data.quoted
    config.data.revision config.data.sheet config.data.skip config.data.split config.data.split.fold config.data.split.folds
    config.data.split.seed config.data.split.test config.data.split.val config.data.target config.data.target_transform
    config.data.task config.data.template config.data.test_path config.data.text config.data.text_features
    config.data.time config.data.unseen_label config.data.val_path config.data.weight config.evaluators
    config.evaluators.classification_error config.evaluators.classification_error._target_ config.evaluators.classification_error.ignore_index
    config.evaluators.classification_error.prefix config.evaluators.classification_error.threshold config.evaluators.classification_error.top_k
    config.facts config.facts.class_weights config.facts.features config.facts.input_shape config.facts.longest_answer
    config.facts.outputs config.facts.tabular config.facts.target_mean config.facts.target_std config.facts.target_transform
    config.facts.task config.facts.total_steps config.freeze config.hooks config.hooks.baselines config.hooks.baselines.boosted
    config.hooks.baselines.linear config.hooks.checkpoint config.hooks.checkpoint.best config.hooks.checkpoint.every
    config.hooks.checkpoint.keep config.hooks.checkpoint.start config.hooks.checkpoint.unit config.hooks.early_stop
    config.hooks.early_stop.baseline config.hooks.early_stop.min_delta config.hooks.early_stop.patience
    config.hooks.evaluate config.hooks.evaluate.batches config.hooks.evaluate.every config.hooks.evaluate.start
    config.hooks.evaluate.unit config.hooks.log config.hooks.log.every config.hooks.log.grad_norm config.hooks.log.start
    config.hooks.log.unit config.hooks.probe._target_ config.hooks.summary config.hooks.summary.depth
    config.hooks.worst config.hooks.worst.rows config.imports config.init_from config.init_strict config.launcher
    config.launcher._target_ config.launcher.fork config.launcher.share_data config.loader config.loader.batch_size
    config.loader.collate config.loader.drop_last config.loader.eval_batch_size config.loader.inputs config.loader.pack
    config.loader.shard config.loader.shuffle config.loader.workers config.loggers config.model config.model._target_
    config.model.dropout config.model.features config.model.hidden config.model.outputs config.monitor
    config.monitor.metric config.monitor.mode config.optimizer config.optimizer._target_ config.optimizer.betas
    config.optimizer.lr config.optimizer.weight_decay config.optimizers config.run config.run.dir config.run.name
    config.run.note config.run.tags config.scheduler config.seed config.split config.split.fold config.split.folds
    config.split.seed config.split.test config.split.val config.sweep config.sweep.dir config.sweep.exclude
    config.sweep.fail_fast config.sweep.folds config.sweep.grace config.sweep.jobs config.sweep.minutes
    config.sweep.paired config.sweep.params config.sweep.pruner config.sweep.sampler config.sweep.seed
    config.sweep.seeds config.sweep.trial_minutes config.sweep.trials config.task config.task._target_
    config.task.ema config.task.evaluate_training config.task.loss config.task.loss._target_ config.task.loss.label_smoothing
    config.task.loss.weight config.task.val_loss config.trainer config.trainer.accumulate config.trainer.channels_last
    config.trainer.clip_norm config.trainer.compile config.trainer.device config.trainer.devices config.trainer.epochs
    config.trainer.overfit_batches config.trainer.precision config.trainer.profile config.trainer.recompute
    config.trainer.steps config.trainer.strategy config.trainer.tf32 config.trainer.threads created data
    data.rows data.rows.train data.rows.val device directions.val/accuracy directions.val/error directions.val/loss
    format id name overrides processes references.key references.value references.value.fold references.value.folds
    references.value.seed references.value.test references.value.val resumes.changed.trainer.epochs resumes.changed.trainer.epochs.from
    resumes.changed.trainer.epochs.to resumes.command resumes.step resumes.time threads workdir
  a/result.json: best best.metric best.step best.value dir epochs error format metrics metrics.lr metrics.train/loss
    metrics.val/accuracy metrics.val/error metrics.val/loss status steps
  a/graph.json: format layers macs nodes nodes.attribute nodes.calls nodes.class nodes.id nodes.macs nodes.name
    nodes.not_counted nodes.output_shapes nodes.parameters nodes.parent nodes.path nodes.scope nodes.shared_parameters
    nodes.total_calls nodes.type not_counted operators parameters samples total_layers total_operators
    trainable unused
  a/preprocessing.json: _target_ classes format inputs inputs.dtype inputs.range inputs.shape kind settings
    task
  b/preprocessing.json: _target_ classes format inputs inputs.dtype inputs.range inputs.shape kind settings
    task
  c/preprocessing.json: _target_ classes format inputs inputs.dtype inputs.range inputs.shape kind settings
    task
  b/artefacts/val/worst.json: columns format images kind name quiet rows step
  s/sweep.json: bases bases.code bases.code_files.new/my_data.py bases.code_files.new/my_model.py bases.code_files.probe.py
    bases.data_files bases.environment best best.command best.dir best.overrides best.params best.params.seed
    best.setting best.trial best.value caveats config_files config_files._base_.copy config_files._base_.digest
    config_files._base_.source config_files.data/digits.copy config_files.data/digits.digest config_files.data/digits.source
    config_files.evaluators/classification_error.copy config_files.evaluators/classification_error.digest
    config_files.evaluators/classification_error.source config_files.hooks/default.copy config_files.hooks/default.digest
    config_files.hooks/default.source config_files.launcher/local.copy config_files.launcher/local.digest
    config_files.launcher/local.source config_files.model/mlp.copy config_files.model/mlp.digest config_files.model/mlp.source
    config_files.optimizer/adamw.copy config_files.optimizer/adamw.digest config_files.optimizer/adamw.source
    config_files.scheduler/none.copy config_files.scheduler/none.digest config_files.scheduler/none.source
    config_files.task/classification.copy config_files.task/classification.digest config_files.task/classification.source
    created defaults dir format id importance metric mode name request request.overrides request.space
    sampler seconds settings settings.mean settings.number settings.overrides settings.params settings.params.seed
    settings.spread settings.status settings.trials status trials trials.bases trials.details trials.dir
    trials.epochs trials.error trials.number trials.overrides trials.params trials.params.seed trials.seconds
    trials.setting trials.status trials.steps trials.threads trials.value workdir workdir.holds workdir.path
  model.pt2.json: classes format inputs inputs.dtype inputs.name inputs.shape outputs outputs.dtype outputs.name
    outputs.shape preprocessing preprocessing.columns preprocessing.columns.mean preprocessing.columns.name
    preprocessing.columns.start preprocessing.columns.std preprocessing.columns.type preprocessing.columns.values
    preprocessing.columns.width preprocessing.dialect.date_order preprocessing.dialect.decimal preprocessing.dialect.delimiter
    preprocessing.dialect.encoding preprocessing.dialect.header preprocessing.dialect.missing preprocessing.dialect.quoted
    preprocessing.dialect.sheet preprocessing.dialect.skip preprocessing.features preprocessing.format
    preprocessing.header preprocessing.keys preprocessing.kind preprocessing.methods.categorical preprocessing.methods.numeric
    preprocessing.profiles.kind preprocessing.profiles.kind.blank preprocessing.profiles.kind.other preprocessing.profiles.x
    preprocessing.profiles.x.blank preprocessing.profiles.x.other preprocessing.target preprocessing.target_encoding.classes
    preprocessing.target_encoding.dtype preprocessing.target_encoding.mean preprocessing.target_encoding.missing_target
    preprocessing.target_encoding.std preprocessing.target_encoding.task preprocessing.target_encoding.unseen_label
    preprocessing.target_encoding.weight preprocessing.units run step targets task weights
