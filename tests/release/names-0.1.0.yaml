# The public names of runner 0.1.0, from surface.py. Never edit this.
names:
  runner.BatchResult: (loss, count=None, output=None, target=None, weight=None, extras=None, values=None,
    summed=False)
  runner.Counter: (steps_per_epoch, *, epochs=None, steps=None)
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
  runner.Monitor: (metric='val/loss', mode='auto')
  runner.Result: class
  runner.Schedule: (every=1, unit='epoch', start=None)
  runner.Stage: class
  runner.Stage.CHECKPOINT: '''<CHECKPOINT>'''
  runner.Stage.DECIDE: '''<DECIDE>'''
  runner.Stage.EVALUATE: '''<EVALUATE>'''
  runner.Stage.REPORT: '''<REPORT>'''
  runner.Task: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.Task.evaluate_batch: (self, model, batch)
  runner.Task.fit_batch: (self, model, batch)
  runner.Task.load_state_dict: (self, state)
  runner.Task.predict: (self, output)
  runner.Task.state_dict: (self)
  runner.Trainer: (model, *, task=None, optimizer=None, scheduler=None, scheduler_unit='step', evaluators=[],
    hooks=[], monitor='val/loss', seed=0, accumulate=1, clip_norm=None, device='auto', precision='fp32',
    compile=False, frozen=[], ranks=None)
  runner.Trainer.evaluate: (self, data, *, split='val', **loading)
  runner.Trainer.fit: (self, train, val=None, *, epochs=None, steps=None, resume=None, **loading)
  runner.Trainer.publish: (self, name, artefact)
  runner.Trainer.record: (self, values)
  runner.Trainer.state_dict: (self)
  runner.Trainer.stop: (self, status='early_stopped')
  runner.cli.main.main: ()
  runner.data.array_data.ArrayData: (fields, *, transform=None, augment=None)
  runner.data.arrays.load_arrays: (path, *, task='classification', dtype='auto', split=None)
  runner.data.bundled.breast_cancer: (split=None)
  runner.data.bundled.diabetes: (split=None)
  runner.data.bundled.digits: (split=None)
  runner.data.images.load_images: (path, *, size=None, channels=None, resize=None, crop_fraction=None,
    resample=None, mean=None, std=None, crop=0, flip=False, skip_unreadable=False, pretrained=None, split=None)
  runner.data.mnist.load_mnist: (name='mnist', path=None, *, url=None, classes=None, crop=0, flip=False,
    split=None)
  runner.data.strips.digit_sequences: (split=None, strips=3000, shortest=2, longest=6)
  runner.data.strips.digit_sets: (split=None, strips=4000, length=4)
  runner.data.table.load_table: (path, target, *, split=None, task='classification', val_path=None, test_path=None,
    weight=None, group=None, time=None, features=None, drop=None, numeric=None, categorical=None, date=None,
    text=None, max_categories=100, text_features=None, pretrained=None, max_length=None, missing=None,
    missing_target='error', unseen_label='error', sheet=None, header=None, delimiter=None, decimal=None,
    encoding=None, date_order=None, quoted=True, skip=None)
  runner.data.text.load_text: (path, *, context=64, stride=None, encoding=None, split=None)
  runner.display.graph.render_graph: (graph, depth=3)
  runner.display.graph.to_mermaid: (graph, depth=3)
  runner.engine.schedulers.Cosine: (optimizer, total_steps, warmup=0, min_lr=0.0)
  runner.engine.schedulers.OneCycle: (optimizer, total_steps, warmup=0.3, div_factor=25.0, final_div_factor=10000.0,
    cycle_momentum=True)
  runner.errors.ConfigError: class
  runner.errors.DataError: class
  runner.errors.NonFiniteError: class
  runner.errors.RunnerError: class
  runner.errors.RunnerError.exit_code: '1'
  runner.errors.RunnerWarning: class
  runner.errors.StoreError: class
  runner.errors.UserError: class
  runner.errors.UserError.exit_code: '2'
  runner.evaluate: (run, overrides=[], *, split=None, weights=None, config_dir=None, quiet=False)
  runner.evaluators.CTCEditDistance: (blank=0, prefix='')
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
  runner.evaluators.LastColumnAUC: (bins=None, prefix='', ignore_index=-100)
  runner.evaluators.LastColumnSum: (prefix='')
  runner.evaluators.Perplexity: (prefix='', ignore_index=-100)
  runner.evaluators.PrecisionRecall: (positive_label=None, threshold=0.5, convention='sklearn', prefix='',
    ignore_index=-100)
  runner.evaluators.Regression: (prefix='')
  runner.evaluators.Sum: (of='output', prefix='')
  runner.evaluators.TorchMetric: (metric, name=None, needs='probabilities', direction='auto', values=None,
    prefix='', **arguments)
  runner.export: (run, output, overrides=[], *, format=None, predictions=False, weights=None, quiet=False)
  runner.graph.summarize: (model, forward, samples)
  runner.graph.summarize_call: (model, /, *args, **kwargs)
  runner.graph.untouched: (model, *others)
  runner.hooks.Checkpoint: (folder, schedule=None, keep=2, extra=None)
  runner.hooks.Checkpoint.latest: (self, ranks=None)
  runner.hooks.EarlyStop: (patience=None, min_delta=0.0, baseline=None)
  runner.hooks.Evaluate: (schedule=None)
  runner.hooks.Log: (schedule=None)
  runner.hooks.Summary: (depth=3)
  runner.hooks.loggers.CSV: (file='metrics.csv')
  runner.hooks.loggers.MLflow: (tracking_uri=None, experiment=None, tags=None)
  runner.hooks.loggers.TensorBoard: (dir=None)
  runner.hooks.loggers.WandB: (project=None, entity=None, group=None, tags=None, mode=None)
  runner.hooks.worst.worst_rows: (model, task, data, count=12, *, classes=None, origins=None, batch_size=32,
    most=4096)
  runner.models.cnn.CNN: (input_shape, outputs, channels=[16, 32], convolutions=1, batch_norm=False, hidden=[],
    dropout=0.0, grid=8)
  runner.models.gpt.GPT: (vocabulary, context, width=64, depth=2, heads=4, dropout=0.0)
  runner.models.hf.load_classifier: (name, outputs, input_shape=None, pretrained=True, hf_processor=None,
    config=None, trust_remote_code=False)
  runner.models.mlp.MLP: (features, outputs, hidden=[64], dropout=0.0)
  runner.models.resnet.ResNet: (input_shape, outputs, channels=[16, 32, 64], blocks=1, dropout=0.0)
  runner.models.strip_readers.CRNN: (input_shape, outputs, channels=32, hidden=64, dropout=0.1)
  runner.models.strip_readers.Spotter: (input_shape, outputs, channels=32, hidden=128)
  runner.predict: (run, source, output, overrides=[], *, weights=None, quiet=False)
  runner.resume: (run, overrides=[], *, config_dir=None, quiet=False)
  runner.sweep.launchers.Launcher: ()
  runner.sweep.launchers.Launcher.close: (self)
  runner.sweep.launchers.Launcher.ended: (self)
  runner.sweep.launchers.Launcher.open: (self, folder, needs)
  runner.sweep.launchers.Launcher.start: (self, order)
  runner.sweep.launchers.Launcher.stop: (self)
  runner.sweep.launchers.Local: (fork=True, share_data=True)
  runner.sweep.launchers.Ray: (address=None, cpus=None, gpus=None, resources=None, ship=[], runtime_env=None)
  runner.sweep.launchers.Slurm: (partition=None, account=None, minutes=60, cpus=None, gpus=None, memory_gb=None,
    requeues=20, warning_seconds=90, setup=[], sbatch=None, cluster='slurm')
  runner.sweep.resume: (sweep, overrides=[], *, quiet=False)
  runner.sweep.run: (overrides=[], *, config_dir=None, config_name=None, quiet=False)
  runner.tasks.BatchResult: (loss, count=None, output=None, target=None, weight=None, extras=None, values=None,
    summed=False)
  runner.tasks.Binary: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.CTC: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.Classification: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.EMA: (decay=0.999)
  runner.tasks.Language: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.MultiLabel: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.Regression: (loss=None, mean=None, std=None, **options)
  runner.tasks.Task: (loss=None, val_loss=None, evaluate_training=False, ema=None, val_model=None)
  runner.tasks.as_result: (returned, rows)
  runner.train: (overrides=[], *, config_dir=None, config_name=None, quiet=False)
bases:
  runner.Result: builtins.dict
  runner.errors.ConfigError: runner.errors.RunnerError runner.errors.UserError builtins.ValueError
  runner.errors.DataError: runner.errors.RunnerError runner.errors.UserError builtins.ValueError
  runner.errors.NonFiniteError: runner.errors.RunnerError
  runner.errors.RunnerWarning: builtins.UserWarning
  runner.errors.StoreError: runner.errors.RunnerError
  runner.errors.UserError: runner.errors.RunnerError builtins.ValueError
  runner.evaluators.CTCEditDistance: runner.evaluators.Evaluator
  runner.evaluators.ClassificationError: runner.evaluators.Evaluator
  runner.evaluators.ConfusionMatrix: runner.evaluators.Evaluator
  runner.evaluators.LastColumnAUC: runner.evaluators.Evaluator
  runner.evaluators.LastColumnSum: runner.evaluators.Evaluator
  runner.evaluators.Perplexity: runner.evaluators.Evaluator
  runner.evaluators.PrecisionRecall: runner.evaluators.Evaluator
  runner.evaluators.Regression: runner.evaluators.Evaluator
  runner.evaluators.Sum: runner.evaluators.Evaluator
  runner.evaluators.TorchMetric: runner.evaluators.Evaluator
  runner.hooks.Checkpoint: runner.Hook
  runner.hooks.EarlyStop: runner.Hook
  runner.hooks.Evaluate: runner.Hook
  runner.hooks.Log: runner.Hook
  runner.hooks.Summary: runner.Hook
  runner.hooks.loggers.CSV: runner.Hook
  runner.hooks.loggers.MLflow: runner.Hook
  runner.hooks.loggers.TensorBoard: runner.Hook
  runner.hooks.loggers.WandB: runner.Hook
  runner.sweep.launchers.Local: runner.sweep.launchers.Launcher
  runner.sweep.launchers.Ray: runner.sweep.launchers.Launcher
  runner.sweep.launchers.Slurm: runner.sweep.launchers.Launcher
  runner.tasks.Binary: runner.Task runner.tasks.Classification runner.tasks.Task
  runner.tasks.CTC: runner.Task runner.tasks.Task
  runner.tasks.Classification: runner.Task runner.tasks.Task
  runner.tasks.Language: runner.Task runner.tasks.Classification runner.tasks.Task
  runner.tasks.MultiLabel: runner.Task runner.tasks.Task
  runner.tasks.Regression: runner.Task runner.tasks.Task
commands:
  runner: {--version: flag false, --install-completion: flag null, --show-completion: flag null}
  train: {argument 1: null..., --multirun: flag false, -m: flag false, --dry-run: flag false, --cfg: 'null',
    -c: 'null', --resolve: flag false, --config-dir: 'null', -cd: 'null', --config-path: 'null', --config-name: 'null',
    -cn: 'null', --json: flag false, --debug: flag false}
  resume: {argument 1: required, argument 2: null..., --config-dir: 'null', -cd: 'null', --config-path: 'null',
    --json: flag false, --debug: flag false}
  sweep: {argument 1: null..., --dry-run: flag false, --multirun: flag false, -m: flag false, --config-dir: 'null',
    -cd: 'null', --config-path: 'null', --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag
      false}
  eval: {argument 1: required, argument 2: null..., --split: 'null', --weights: 'null', --config-dir: 'null',
    -cd: 'null', --config-path: 'null', --json: flag false, --debug: flag false}
  predict: {argument 1: required, argument 2: required, argument 3: null..., --output: required, -o: required,
    --weights: 'null', --config-dir: 'null', -cd: 'null', --config-path: 'null', --json: flag false, --debug: flag
      false}
  export: {argument 1: required, argument 2: null..., --format: 'null', --output: 'null', -o: 'null',
    --predictions: flag false, --weights: 'null', --config-dir: 'null', -cd: 'null', --config-path: 'null',
    --json: flag false, --debug: flag false}
  init: {argument 1: '"."', --json: flag false, --debug: flag false}
  summary: {argument 1: null..., --depth: 'null', --format: '"table"', --config-dir: 'null', -cd: 'null',
    --config-path: 'null', --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag false}
  config: {argument 1: null..., --options: flag false, --resolve: flag false, --cfg: '"job"', --config-dir: 'null',
    -cd: 'null', --config-path: 'null', --config-name: 'null', -cn: 'null', --json: flag false, --debug: flag
      false}
  ls: {argument 1: null..., --status: null..., --where: null..., --filter: null..., -w: null..., --sort: '"age"',
    -s: '"age"', --reverse: flag false, -r: flag false, --limit: 'null', -n: 'null', --trials: flag false,
    --json: flag false, --debug: flag false}
  show: {argument 1: '"last"', --metric: null..., -m: null..., --follow: flag false, -f: flag false, --depth: '3',
    --top: '20', --json: flag false, --debug: flag false}
  compare: {argument 1: required..., --metric: null..., -m: null..., --csv: flag false, --json: flag false,
    --debug: flag false}
  report: {argument 1: required..., --output: '"report.html"', -o: '"report.html"', --title: 'null', --top: '10',
    --json: flag false, --debug: flag false}
config:
  seed: 0
  run.dir: null
  run.name: null
  model._target_: runner.models.mlp.MLP
  model.features: '${facts.features}'
  model.outputs: '${facts.outputs}'
  model.hidden: [64]
  model.dropout: 0.0
  data._target_: runner.data.bundled.digits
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
  monitor.metric: val/loss
  monitor.mode: auto
  evaluators.classification_error._target_: runner.evaluators.ClassificationError
  evaluators.classification_error.top_k: 1
  evaluators.classification_error.threshold: 0.5
  evaluators.classification_error.prefix: ''
  evaluators.classification_error.ignore_index: -100
  hooks.evaluate.every: 1
  hooks.evaluate.unit: epoch
  hooks.evaluate.start: null
  hooks.log.every: 50
  hooks.log.unit: step
  hooks.log.start: null
  hooks.checkpoint.every: 1
  hooks.checkpoint.unit: epoch
  hooks.checkpoint.start: null
  hooks.checkpoint.keep: 2
  hooks.early_stop.patience: null
  hooks.early_stop.min_delta: 0.0
  hooks.early_stop.baseline: null
  hooks.summary.depth: 3
  hooks.worst.rows: 12
  loggers: {}
  init_from: null
  init_strict: true
  freeze: []
  sweep.dir: null
  sweep.sampler: grid
  sweep.trials: null
  sweep.minutes: null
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
  facts.total_steps: null
  launcher._target_: runner.sweep.launchers.Local
  launcher.fork: true
  launcher.share_data: true
options:
  model=cnn: {model._target_: runner.models.cnn.CNN, model.input_shape: '${facts.input_shape}', model.channels: [
      16, 32], model.convolutions: 1, model.batch_norm: false, model.hidden: [], model.grid: 8, without: model.features}
  model=crnn: {model._target_: runner.models.strip_readers.CRNN, model.input_shape: '${facts.input_shape}',
    model.channels: 32, model.hidden: 64, model.dropout: 0.1, without: model.features}
  model=gpt: {model._target_: runner.models.gpt.GPT, model.vocabulary: '${facts.outputs}', model.context: '${facts.features}',
    model.width: 64, model.depth: 2, model.heads: 4, without: model.features model.hidden model.outputs}
  model=hf model.name=a: {model._target_: runner.models.hf.load_classifier, model.name: a, model.input_shape: '${facts.input_shape}',
    model.pretrained: true, model.hf_processor: '${model.name}', model.config: {}, model.trust_remote_code: false,
    optimizer.lr: 5.0e-05, trainer.epochs: 3, without: model.dropout model.features model.hidden}
  model=mlp: {}
  model=resnet: {model._target_: runner.models.resnet.ResNet, model.input_shape: '${facts.input_shape}',
    model.channels: [16, 32, 64], model.blocks: 1, without: model.features model.hidden}
  model=spotter: {model._target_: runner.models.strip_readers.Spotter, model.input_shape: '${facts.input_shape}',
    model.channels: 32, model.hidden: 128, without: model.dropout model.features}
  data=arrays data.path=a: {data._target_: runner.data.arrays.load_arrays, data.path: a, data.dtype: auto,
    data.task: '${facts.task}'}
  data=breast_cancer: {data._target_: runner.data.bundled.breast_cancer, task._target_: runner.tasks.Binary,
    evaluators.last_column_auc._target_: runner.evaluators.LastColumnAUC, evaluators.last_column_auc.bins: null,
    evaluators.last_column_auc.prefix: '', evaluators.last_column_auc.ignore_index: -100, evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall,
    evaluators.precision_recall.positive_label: 1, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100}
  data=diabetes: {data._target_: runner.data.bundled.diabetes, task._target_: runner.tasks.Regression,
    task.loss._target_: torch.nn.MSELoss, task.mean: '${facts.target_mean}', task.std: '${facts.target_std}',
    evaluators.regression._target_: runner.evaluators.Regression, evaluators.regression.prefix: '', without: evaluators.classification_error
      task.loss.label_smoothing task.loss.weight}
  data=digit_sequences: {model._target_: runner.models.strip_readers.CRNN, model.input_shape: '${facts.input_shape}',
    model.channels: 32, model.hidden: 64, model.dropout: 0.1, data._target_: runner.data.strips.digit_sequences,
    data.strips: 3000, data.shortest: 2, data.longest: 6, task._target_: runner.tasks.CTC, task.loss._target_: torch.nn.CTCLoss,
    task.loss.blank: 0, task.loss.zero_infinity: true, evaluators.ctc_edit_distance._target_: runner.evaluators.CTCEditDistance,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error
      model.features task.loss.label_smoothing task.loss.weight}
  data=digit_sets: {data._target_: runner.data.strips.digit_sets, data.strips: 4000, data.length: 4, task._target_: runner.tasks.MultiLabel,
    task.loss._target_: torch.nn.BCEWithLogitsLoss, evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall,
    evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: task.loss.label_smoothing
      task.loss.weight}
  data=digits: {}
  data=fashion_mnist: {data._target_: runner.data.mnist.load_mnist, data.name: fashion_mnist, data.path: null,
    data.url: null, data.classes: null, data.crop: 0, data.flip: false}
  data=images data.path=a: {data._target_: runner.data.images.load_images, data.path: a, data.size: null,
    data.channels: null, data.resize: null, data.crop_fraction: null, data.resample: null, data.mean: null,
    data.std: null, data.crop: 0, data.flip: false, data.skip_unreadable: false, data.pretrained: '${oc.select:model.hf_processor,null}'}
  data=mnist: {data._target_: runner.data.mnist.load_mnist, data.name: mnist, data.path: null, data.url: null,
    data.classes: null, data.crop: 0, data.flip: false}
  data=table data.path=a data.target=b: {data._target_: runner.data.table.load_table, data.path: a, data.target: b,
    data.val_path: null, data.test_path: null, data.task: '${facts.task}', data.weight: null, data.group: null,
    data.time: null, data.features: null, data.drop: [], data.numeric: [], data.categorical: [], data.date: [],
    data.text: [], data.max_categories: 100, data.text_features: null, data.pretrained: '${oc.select:model.hf_processor,null}',
    data.max_length: null, data.missing: [], data.missing_target: error, data.unseen_label: error, data.sheet: null,
    data.header: null, data.delimiter: null, data.decimal: null, data.encoding: null, data.date_order: null,
    data.quoted: true, data.skip: []}
  data=text data.path=a: {model._target_: runner.models.gpt.GPT, model.vocabulary: '${facts.outputs}',
    model.context: '${facts.features}', model.width: 64, model.depth: 2, model.heads: 4, data._target_: runner.data.text.load_text,
    data.path: a, data.context: 64, data.stride: null, data.encoding: null, task._target_: runner.tasks.Language,
    evaluators.perplexity._target_: runner.evaluators.Perplexity, evaluators.perplexity.prefix: '', evaluators.perplexity.ignore_index: -100,
    without: evaluators.classification_error model.features model.hidden model.outputs}
  task=binary: {task._target_: runner.tasks.Binary, evaluators.last_column_auc._target_: runner.evaluators.LastColumnAUC,
    evaluators.last_column_auc.bins: null, evaluators.last_column_auc.prefix: '', evaluators.last_column_auc.ignore_index: -100,
    evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall, evaluators.precision_recall.positive_label: 1,
    evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn, evaluators.precision_recall.prefix: '',
    evaluators.precision_recall.ignore_index: -100}
  task=classification: {}
  task=ctc: {task._target_: runner.tasks.CTC, task.loss._target_: torch.nn.CTCLoss, task.loss.blank: 0,
    task.loss.zero_infinity: true, evaluators.ctc_edit_distance._target_: runner.evaluators.CTCEditDistance,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error
      task.loss.label_smoothing task.loss.weight}
  task=language: {task._target_: runner.tasks.Language, evaluators.perplexity._target_: runner.evaluators.Perplexity,
    evaluators.perplexity.prefix: '', evaluators.perplexity.ignore_index: -100, without: evaluators.classification_error}
  task=multilabel: {task._target_: runner.tasks.MultiLabel, task.loss._target_: torch.nn.BCEWithLogitsLoss,
    evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall, evaluators.precision_recall.positive_label: null,
    evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn, evaluators.precision_recall.prefix: '',
    evaluators.precision_recall.ignore_index: -100, without: task.loss.label_smoothing task.loss.weight}
  task=regression: {task._target_: runner.tasks.Regression, task.loss._target_: torch.nn.MSELoss, task.mean: '${facts.target_mean}',
    task.std: '${facts.target_std}', evaluators.regression._target_: runner.evaluators.Regression, evaluators.regression.prefix: '',
    without: evaluators.classification_error task.loss.label_smoothing task.loss.weight}
  optimizer=adam: {optimizer._target_: torch.optim.Adam, optimizer.weight_decay: 0.0}
  optimizer=adamw: {}
  optimizer=finetune: {optimizer.lr: 5.0e-05}
  optimizer=rmsprop: {optimizer._target_: torch.optim.RMSprop, optimizer.alpha: 0.99, optimizer.momentum: 0.0,
    optimizer.weight_decay: 0.0, without: optimizer.betas optimizer.eps}
  optimizer=sgd: {optimizer._target_: torch.optim.SGD, optimizer.lr: 0.1, optimizer.momentum: 0.0, optimizer.nesterov: false,
    optimizer.weight_decay: 0.0, without: optimizer.betas optimizer.eps}
  scheduler=cosine: {scheduler._target_: runner.engine.schedulers.Cosine, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.05, scheduler.min_lr: 0.0, without: scheduler}
  scheduler=none: {}
  scheduler=one_cycle: {scheduler._target_: runner.engine.schedulers.OneCycle, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.3, scheduler.div_factor: 25.0, scheduler.final_div_factor: 10000.0, scheduler.cycle_momentum: true,
    without: scheduler}
  scheduler=plateau: {scheduler._target_: torch.optim.lr_scheduler.ReduceLROnPlateau, scheduler.factor: 0.1,
    scheduler.patience: 3, scheduler.threshold: 0.0001, scheduler.cooldown: 0, scheduler.min_lr: 0.0,
    without: scheduler}
  scheduler=step: {scheduler._target_: torch.optim.lr_scheduler.StepLR, scheduler.unit: epoch, scheduler.step_size: 10,
    scheduler.gamma: 0.1, without: scheduler}
  launcher=local: {}
  launcher=ray: {launcher._target_: runner.sweep.launchers.Ray, launcher.address: null, launcher.cpus: null,
    launcher.gpus: null, launcher.resources: {}, launcher.ship: [], launcher.runtime_env: {}, without: launcher.fork
      launcher.share_data}
  launcher=slurm: {launcher._target_: runner.sweep.launchers.Slurm, launcher.partition: null, launcher.account: null,
    launcher.minutes: 60, launcher.cpus: null, launcher.gpus: null, launcher.memory_gb: null, launcher.requeues: 20,
    launcher.warning_seconds: 90, launcher.setup: [], launcher.sbatch: {}, launcher.cluster: slurm, without: launcher.fork
      launcher.share_data}
  'evaluators=[classification_error]': {}
  'evaluators=[confusion_matrix]': {evaluators.confusion_matrix._target_: runner.evaluators.ConfusionMatrix,
    evaluators.confusion_matrix.threshold: 0.5, evaluators.confusion_matrix.max_classes: 100, evaluators.confusion_matrix.prefix: '',
    evaluators.confusion_matrix.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[ctc_edit_distance]': {evaluators.ctc_edit_distance._target_: runner.evaluators.CTCEditDistance,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error}
  'evaluators=[last_column_auc]': {evaluators.last_column_auc._target_: runner.evaluators.LastColumnAUC,
    evaluators.last_column_auc.bins: null, evaluators.last_column_auc.prefix: '', evaluators.last_column_auc.ignore_index: -100,
    without: evaluators.classification_error}
  'evaluators=[last_column_sum]': {evaluators.last_column_sum._target_: runner.evaluators.LastColumnSum,
    evaluators.last_column_sum.prefix: '', without: evaluators.classification_error}
  'evaluators=[perplexity]': {evaluators.perplexity._target_: runner.evaluators.Perplexity, evaluators.perplexity.prefix: '',
    evaluators.perplexity.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[precision_recall]': {evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall,
    evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: evaluators.classification_error}
  'evaluators=[regression]': {evaluators.regression._target_: runner.evaluators.Regression, evaluators.regression.prefix: '',
    without: evaluators.classification_error}
  'evaluators=[sum]': {evaluators.sum._target_: runner.evaluators.Sum, evaluators.sum.of: output, evaluators.sum.prefix: '',
    without: evaluators.classification_error}
  'evaluators=[torchmetrics] evaluators.torchmetrics.metric=a': {evaluators.torchmetrics._target_: runner.evaluators.TorchMetric,
    evaluators.torchmetrics.metric: a, evaluators.torchmetrics.name: null, evaluators.torchmetrics.needs: probabilities,
    evaluators.torchmetrics.direction: auto, evaluators.torchmetrics.values: null, evaluators.torchmetrics.prefix: '',
    without: evaluators.classification_error}
  hooks=default: {}
  hooks=early_stop: {hooks.early_stop.patience: 5}
  hooks=steps: {hooks.evaluate.every: 500, hooks.evaluate.unit: step, hooks.checkpoint.every: 500, hooks.checkpoint.unit: step}
  hooks=timed: {hooks.evaluate.every: 10, hooks.evaluate.unit: minute, hooks.checkpoint.every: 10, hooks.checkpoint.unit: minute}
  'loggers=[csv]': {loggers.csv._target_: runner.hooks.loggers.CSV, loggers.csv.file: metrics.csv, without: loggers}
  'loggers=[mlflow]': {loggers.mlflow._target_: runner.hooks.loggers.MLflow, loggers.mlflow.tracking_uri: null,
    loggers.mlflow.experiment: null, loggers.mlflow.tags: null, without: loggers}
  'loggers=[tensorboard]': {loggers.tensorboard._target_: runner.hooks.loggers.TensorBoard, loggers.tensorboard.dir: null,
    without: loggers}
  'loggers=[wandb]': {loggers.wandb._target_: runner.hooks.loggers.WandB, loggers.wandb.project: null,
    loggers.wandb.entity: null, loggers.wandb.group: null, loggers.wandb.tags: null, loggers.wandb.mode: null,
    without: loggers}
  experiment=digits_ctc: {model._target_: runner.models.strip_readers.CRNN, model.input_shape: '${facts.input_shape}',
    model.channels: 32, model.hidden: 64, model.dropout: 0.1, data._target_: runner.data.strips.digit_sequences,
    data.strips: 3000, data.shortest: 2, data.longest: 6, task._target_: runner.tasks.CTC, task.loss._target_: torch.nn.CTCLoss,
    task.loss.blank: 0, task.loss.zero_infinity: true, optimizer.lr: 0.005, scheduler._target_: runner.engine.schedulers.Cosine,
    scheduler.total_steps: '${facts.total_steps}', scheduler.warmup: 0.05, scheduler.min_lr: 0.0, trainer.epochs: 6,
    trainer.clip_norm: 5.0, monitor.metric: val/token_error_rate, evaluators.ctc_edit_distance._target_: runner.evaluators.CTCEditDistance,
    evaluators.ctc_edit_distance.blank: 0, evaluators.ctc_edit_distance.prefix: '', without: evaluators.classification_error
      model.features scheduler task.loss.label_smoothing task.loss.weight}
  experiment=digits_multilabel: {model._target_: runner.models.strip_readers.Spotter, model.input_shape: '${facts.input_shape}',
    model.channels: 32, model.hidden: 128, data._target_: runner.data.strips.digit_sets, data.strips: 4000,
    data.length: 4, task._target_: runner.tasks.MultiLabel, task.loss._target_: torch.nn.BCEWithLogitsLoss,
    optimizer.lr: 0.005, scheduler._target_: runner.engine.schedulers.Cosine, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.05, scheduler.min_lr: 0.0, trainer.epochs: 8, monitor.metric: val/micro_f1, evaluators.precision_recall._target_: runner.evaluators.PrecisionRecall,
    evaluators.precision_recall.positive_label: null, evaluators.precision_recall.threshold: 0.5, evaluators.precision_recall.convention: sklearn,
    evaluators.precision_recall.prefix: '', evaluators.precision_recall.ignore_index: -100, without: model.dropout
      model.features scheduler task.loss.label_smoothing task.loss.weight}
  experiment=fashion_cnn: {model._target_: runner.models.cnn.CNN, model.input_shape: '${facts.input_shape}',
    model.channels: [32, 32, 64], model.convolutions: [1, 2, 2], model.batch_norm: true, model.hidden: [
      128], model.dropout: 0.1, model.grid: 8, data._target_: runner.data.mnist.load_mnist, data.name: fashion_mnist,
    data.path: null, data.url: null, data.classes: null, data.crop: 0, data.flip: true, split.val: 0.1,
    loader.batch_size: 64, task.loss.label_smoothing: 0.1, optimizer.lr: 0.003, optimizer.weight_decay: 0.1,
    scheduler._target_: runner.engine.schedulers.Cosine, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.15, scheduler.min_lr: 0.0, trainer.epochs: 12, monitor.metric: val/accuracy, without: model.features
      scheduler}
  experiment=fashion_mlp: {model.hidden: [256, 128, 100], model.dropout: 0.1, data._target_: runner.data.mnist.load_mnist,
    data.name: fashion_mnist, data.path: null, data.url: null, data.classes: null, data.crop: 0, data.flip: false,
    split.val: 0.1, loader.batch_size: 128, task.loss.label_smoothing: 0.1, optimizer.lr: 0.002, optimizer.weight_decay: 0.05,
    scheduler._target_: runner.engine.schedulers.Cosine, scheduler.total_steps: '${facts.total_steps}',
    scheduler.warmup: 0.05, scheduler.min_lr: 0.0, monitor.metric: val/accuracy, without: scheduler}
spellings:
  trainer.precision: {'32': fp32, float32: fp32, 32-true: fp32, '16': fp16, float16: fp16, 16-mixed: fp16,
    bfloat16: bf16, bf16-mixed: bf16, BF16: bf16, fp16: fp16}
  hooks.log.unit: {epoch: epoch, epochs: epoch, steps: step, minute: minute, minutes: minute, never: never,
    STEP: step}
  loader.shuffle: {'yes': true, 'no': false, 'on': true, 'off': false, '1': true, '0': false, 'True': true,
    'FALSE': false, '''true''': true, '''No''': false}
  trainer.epochs: {'''3''': 3, '3.0': 3, 1e2: 100, '''1e2''': 100}
  trainer.clip_norm: {'2': 2, '''0.5''': 0.5, none: null, '''None''': null}
  trainer.threads: {AUTO: auto, '''2''': 2}
  trainer.channels_last: {Auto: auto, 'yes': true, 'false': false}
  trainer.strategy: {FSDP: fsdp}
  optimizer.lr: {'''1e-3''': 0.001, '0': 0}
  monitor.mode: {min: min, MAX: max}
  sweep.sampler: {random: random, TPE: tpe}
  sweep.pruner: {asha: asha, Median: median, none: null}
  run.name: {'7': '7', '1.5': '1.5'}
  freeze: {head: [head], '0': ['0'], '[0,head]': ['0', head], 'null': []}
  hooks.summary: {'null': null, 'false': null}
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
  monitor.best_step: <int>
  monitor.best_value: <float>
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
  predict a rows.csv -o out.csv --json: {exit: 0, keys: columns dir format output rows step weights}
  export a -o model.pt2 --json: {exit: 0, keys: checked checked.batch_sizes checked.largest_difference
      classes dir format inputs inputs.dtype inputs.name inputs.shape model_format output output_is outputs
      outputs.dtype outputs.name outputs.shape preprocessing preprocessing.columns preprocessing.columns.flag_missing
      preprocessing.columns.has_other preprocessing.columns.mean preprocessing.columns.name preprocessing.columns.start
      preprocessing.columns.std preprocessing.columns.type preprocessing.columns.values preprocessing.columns.width
      preprocessing.dialect preprocessing.dialect.binding preprocessing.dialect.date_order preprocessing.dialect.decimal
      preprocessing.dialect.delimiter preprocessing.dialect.encoding preprocessing.dialect.header preprocessing.dialect.missing
      preprocessing.dialect.quoted preprocessing.dialect.sheet preprocessing.dialect.skip preprocessing.features
      preprocessing.format preprocessing.header preprocessing.keys preprocessing.kind preprocessing.methods
      preprocessing.methods.categorical preprocessing.methods.numeric preprocessing.target preprocessing.target_encoding
      preprocessing.target_encoding.classes preprocessing.target_encoding.dtype preprocessing.target_encoding.mean
      preprocessing.target_encoding.missing_target preprocessing.target_encoding.std preprocessing.target_encoding.task
      preprocessing.target_encoding.unseen_label preprocessing.target_encoding.weight preprocessing.units
      run step targets task versions weights}
  summary a --json: {exit: 0, keys: format layers macs nodes nodes.attribute nodes.calls nodes.class nodes.id
      nodes.macs nodes.name nodes.not_counted nodes.output_shapes nodes.parameters nodes.parent nodes.path
      nodes.scope nodes.shared_parameters nodes.total_calls nodes.type not_counted operators parameters
      samples total_layers total_operators trainable unused}
  ls a --json: {exit: 0, keys: best best.metric best.step best.value created dir epochs error id kind
      metrics metrics.lr metrics.train/loss metrics.val/accuracy metrics.val/error metrics.val/loss name
      notes settings status steps}
  show a --json: {exit: 0, keys: artefacts artefacts.data/Columns artefacts.data/Columns.columns artefacts.data/Columns.format
      artefacts.data/Columns.kind artefacts.data/Columns.name artefacts.data/Columns.rows artefacts.val/worst
      artefacts.val/worst.columns artefacts.val/worst.format artefacts.val/worst.kind artefacts.val/worst.name
      artefacts.val/worst.quiet artefacts.val/worst.rows artefacts.val/worst.searched artefacts.val/worst.step
      best best.metric best.step best.value curves curves.lr curves.lr.step curves.lr.value curves.train/loss
      curves.train/loss.step curves.train/loss.value curves.val/accuracy curves.val/accuracy.step curves.val/accuracy.value
      curves.val/error curves.val/error.step curves.val/error.value curves.val/loss curves.val/loss.step
      curves.val/loss.value dir epochs error format graph id metrics metrics.lr metrics.train/loss metrics.val/accuracy
      metrics.val/error metrics.val/loss name notes settings status steps}
  compare a b --json: {exit: 0, keys: best best.best_val/loss best.train/loss best.val/accuracy best.val/error
      best.val/loss metrics metrics.best_val/loss metrics.train/loss metrics.val/accuracy metrics.val/error
      metrics.val/loss runs runs.best runs.best.metric runs.best.step runs.best.value runs.dir runs.epochs
      runs.error runs.id runs.metrics runs.metrics.lr runs.metrics.train/loss runs.metrics.val/accuracy
      runs.metrics.val/error runs.metrics.val/loss runs.name runs.notes runs.status runs.steps settings}
  report a -o report.html --json: {exit: 0, keys: file notes runs}
  init new --json: {exit: 0, keys: dir files format kept}
  'sweep seed=1,2 trainer.steps=1 sweep.dir=s sweep.jobs=1 --json': {exit: 0, keys: best best.command
      best.dir best.overrides best.params best.params.seed best.setting best.trial best.value created
      dir format id importance metric mode name request request.config_dir request.config_name request.overrides
      request.space sampler seconds settings settings.mean settings.number settings.overrides settings.params
      settings.params.seed settings.spread settings.status settings.trials status trials trials.details
      trials.dir trials.epochs trials.error trials.number trials.overrides trials.params trials.params.seed
      trials.seconds trials.setting trials.status trials.steps trials.value workdir workdir.from_sweep
      workdir.holds workdir.path}
  show s --json: {exit: 0, keys: best best.command best.dir best.overrides best.params best.params.seed
      best.setting best.trial best.value created dir format id importance metric mode name notes request
      request.config_dir request.config_name request.overrides request.space sampler seconds settings
      settings.mean settings.number settings.overrides settings.params settings.params.seed settings.spread
      settings.status settings.trials status trials trials.details trials.dir trials.epochs trials.error
      trials.number trials.overrides trials.params trials.params.seed trials.seconds trials.setting trials.status
      trials.steps trials.value workdir workdir.from_sweep workdir.holds workdir.path}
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
    choices.model choices.optimizer choices.scheduler choices.task command created data data.fingerprint
    data.probes data.rows data.rows.train data.rows.val device directions directions.val/accuracy directions.val/error
    directions.val/loss format git id local_paths name overrides processes references references.expression
    references.key references.value references.value.fold references.value.folds references.value.seed
    references.value.test references.value.val resumes resumes.changed resumes.changed.trainer.epochs
    resumes.changed.trainer.epochs.from resumes.changed.trainer.epochs.to resumes.command resumes.step
    resumes.time resumes.versions threads versions workdir workdir_from_run
  a/result.json: best best.metric best.step best.value dir epochs error format metrics metrics.lr metrics.train/loss
    metrics.val/accuracy metrics.val/error metrics.val/loss status steps
  a/graph.json: format layers macs nodes nodes.attribute nodes.calls nodes.class nodes.id nodes.macs nodes.name
    nodes.not_counted nodes.output_shapes nodes.parameters nodes.parent nodes.path nodes.scope nodes.shared_parameters
    nodes.total_calls nodes.type not_counted operators parameters samples total_layers total_operators
    trainable unused
  a/preprocessing.json: classes format inputs inputs.dtype inputs.range inputs.shape kind settings task
  b/preprocessing.json: classes format inputs inputs.dtype inputs.range inputs.shape kind settings task
  c/preprocessing.json: classes format inputs inputs.dtype inputs.range inputs.shape kind settings task
  b/artefacts/val/worst.json: columns format images kind name quiet rows searched step
  s/sweep.json: best best.command best.dir best.overrides best.params best.params.seed best.setting best.trial
    best.value created dir format id importance metric mode name request request.config_dir request.config_name
    request.overrides request.space sampler seconds settings settings.mean settings.number settings.overrides
    settings.params settings.params.seed settings.spread settings.status settings.trials status trials
    trials.details trials.dir trials.epochs trials.error trials.number trials.overrides trials.params
    trials.params.seed trials.seconds trials.setting trials.status trials.steps trials.value workdir workdir.from_sweep
    workdir.holds workdir.path
  model.pt2.json: checked checked.batch_sizes checked.largest_difference classes format inputs inputs.dtype
    inputs.name inputs.shape model_format output_is outputs outputs.dtype outputs.name outputs.shape preprocessing
    preprocessing.columns preprocessing.columns.flag_missing preprocessing.columns.has_other preprocessing.columns.mean
    preprocessing.columns.name preprocessing.columns.start preprocessing.columns.std preprocessing.columns.type
    preprocessing.columns.values preprocessing.columns.width preprocessing.dialect preprocessing.dialect.binding
    preprocessing.dialect.date_order preprocessing.dialect.decimal preprocessing.dialect.delimiter preprocessing.dialect.encoding
    preprocessing.dialect.header preprocessing.dialect.missing preprocessing.dialect.quoted preprocessing.dialect.sheet
    preprocessing.dialect.skip preprocessing.features preprocessing.format preprocessing.header preprocessing.keys
    preprocessing.kind preprocessing.methods preprocessing.methods.categorical preprocessing.methods.numeric
    preprocessing.target preprocessing.target_encoding preprocessing.target_encoding.classes preprocessing.target_encoding.dtype
    preprocessing.target_encoding.mean preprocessing.target_encoding.missing_target preprocessing.target_encoding.std
    preprocessing.target_encoding.task preprocessing.target_encoding.unseen_label preprocessing.target_encoding.weight
    preprocessing.units run step targets task versions weights
