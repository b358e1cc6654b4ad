"""Assembling a training from its config. Start with `build_training`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from torch import nn

from runner.common import findings
from runner.common.artefacts import Graph
from runner.common.counter import Counter
from runner.common.tensors import rng
from runner.common.trees import differences, is_within
from runner.config import Config
from runner.config import settings as sections
from runner.config.arguments import parameters_of
from runner.config.imports import make_importable
from runner.config.instantiate import Builder
from runner.config.schema import COLLECTIONS, SCHEDULE
from runner.config.settings import Node
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.engine.checks import epochs_in
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, RunInfo, Schedule
from runner.engine.model_mistakes import ModelTrial
from runner.engine.monitor import Monitor
from runner.engine.passes import in_halves
from runner.engine.state import TrainerState
from runner.engine.trainer import Trainer
from runner.engine.trial import keeping_attributes, try_batch
from runner.errors import ConfigError, warn
from runner.evaluators import Evaluator
from runner.experiment.assembly.classes import check_positive_class
from runner.experiment.assembly.data import RunData, limited, make_loaders, read_data
from runner.experiment.assembly.facts import with_batch_facts, with_open_facts, with_task_fact
from runner.experiment.assembly.fine_tuning import Unfreeze, layer_ids
from runner.experiment.assembly.model import Components, build_components, set_up_device
from runner.experiment.assembly.optimizers import build_optimizers, optimizer_sections
from runner.experiment.assembly.transforms import EarlierRun
from runner.experiment.assembly.warm_start import load_initial_weights
from runner.experiment.diagnosis import explaining
from runner.experiment.model_files import from_run_folder
from runner.experiment.saved import Origin, SavedRun
from runner.graph import untouched
from runner.hooks import EarlyStop, Evaluate, Log, Summary
from runner.hooks.summary import graph_of
from runner.loading import Loader
from runner.optim.scheduled import ScheduledOptimizer
from runner.store.migrations import predates_checks, upgraded_runtime
from runner.tasks import Task
from runner.tasks.inspection import can_evaluate, has_only_fit_step, overrides, validation_model

_BUILT_SECTIONS = ("model", "data", "task", "optimizer", "optimizers", "scheduler", *COLLECTIONS)


def build_training(
    config: Config,
    ranks: Ranks | None = None,
    *,
    resumed: SavedRun | None = None,
    built_data: object = None,
    with_hooks: bool = True,
    origin: Origin | None = None,
) -> Training:
    """Build everything that training needs, each part from those before it.

    A `resumed` run has its splits and facts already, and a rerun repeats `origin`'s choices.
    `built_data` is what the `data` section builds, if the caller has that already.
    """
    ranks = ranks or Ranks()
    make_importable()
    earlier = EarlierRun(upgraded_runtime(origin.record), origin.changed) if origin else None
    if resumed:
        config = from_run_folder(config, resumed.folder)
        earlier = EarlierRun(upgraded_runtime(resumed.record))
    check_arguments(config, _BUILT_SECTIONS)
    device = set_up_device(config, ranks)

    # The data, and the facts that it gives the rest of the config.
    if not resumed:
        config = with_task_fact(config.without_facts())
    with ranks.main_first():
        splits, rows = read_data(config, resumed.split_rows() if resumed else None, built_data)
    config = with_open_facts(config, splits)
    shards = resumed.record["data"].get("shards", 1) if resumed else None
    loaders = make_loaders(splits, config, device, ranks, shards)
    data = RunData(splits, rows, limited(loaders, config))
    budget, loader = config.settings.trainer, data.loaders["train"]
    per_epoch = loader.steps_per_epoch(budget.accumulate)
    counter = Counter(per_epoch, epochs=budget.epochs, steps=budget.steps)
    if not resumed:
        config = with_batch_facts(config, splits, data.loaders, data.sample, ranks)
    config = config.with_facts(total_steps=counter.total_steps)

    # The task and the model. A resumed model gets its weights later, from the checkpoint.
    components = build_components(config, device, counter, ranks, data, earlier)
    task, model, initial = components.task, components.model, None
    if not resumed:
        initial = _initialise(model, config, splits, ranks)
        check_positive_class(config, task, splits)
    _check_task(task, config, data)

    # The hooks see the model whole, and the optimizers see its shards.
    hooks = _build_hooks(config, model, ranks.is_main) if with_hooks else {}
    decays = any(each.optimizer.get("layer_decay") for each in optimizer_sections(config).values())
    if decays and not hasattr(model, "layer_ids"):
        task.prepare(model, device)
        vars(model)["layer_ids"] = layer_ids(model, task, data.sample)
    if config.settings.unfreeze_at is not None:
        if not config.settings.freeze:
            findings.fail("unused_setting", "unfreeze_at has no effect without freeze.")
        hooks["unfreeze"] = Unfreeze(config.settings.unfreeze_at, components.trainable)
    if ranks.sharded:
        _shard(components, data, hooks.values(), ranks, is_new=not resumed)
    optimizers = build_optimizers(config, model, task, epochs_in(loader, budget.epochs, counter))
    return Training(config, ranks, data, components, optimizers, hooks, initial, is_new=not resumed)


@dataclass(frozen=True)
class Training:
    """The parts of a training. `trainer` puts them together."""

    config: Config
    """The run's config, with `facts` filled in from the data."""
    ranks: Ranks
    data: RunData
    components: Components
    optimizers: dict[str, ScheduledOptimizer]
    """The optimizers by name. Empty if the task makes its own."""
    hooks: dict[str, Hook | None]
    """The hooks that the config names, except those that need a run's folder."""
    initial: Path | None
    """The weights file that `init_from` resolved to."""
    is_new: bool

    def trainer(self, hooks: Mapping[str, Hook | None], run: RunInfo | None = None) -> Trainer:
        settings, components = self.config.settings, self.components
        # Without a hook of the user's, only an evaluation can record the monitored metric.
        may_record = settings.hooks.has_own
        trainer = Trainer(
            components.model,
            task=components.task,
            optimizer=self.optimizers or None,
            evaluators=build_evaluators(self.config),
            hooks=hooks,
            monitor=Monitor(settings.monitor.metric, settings.monitor.mode, strict=not may_record),
            seed=settings.seed,
            accumulate=settings.trainer.accumulate,
            micro_batch=settings.trainer.micro_batch,
            clip_norm=settings.trainer.clip_norm,
            device=components.device,
            precision=settings.trainer.precision,
            compile=settings.trainer.compile,
            frozen=components.frozen,
            ranks=self.ranks,
            run=run,
            classes=self.data.splits.classes,
        )
        self._check_users_of_monitor(trainer)
        if self.is_new:
            loader = self.data.loaders["train"]
            trainer.check(loader, settings.facts.total_steps, bool(self.val_sets))
        return trainer

    def fit(self, trainer: Trainer, state: TrainerState | None) -> None:
        budget = self.config.settings.trainer
        named = {name.removeprefix("val/"): loader for name, loader in self.val_sets.items()}
        train, val = self.data.loaders["train"], self.val_sets.get("val", named or None)
        trainer.fit(train, val, epochs=budget.epochs, steps=budget.steps, resume=state)

    def differs_only_in_optimizer(self, config: Config) -> bool:
        """Whether `config` differs from this training's only in numeric optimizer settings."""
        changed = differences(self.config.without_facts().tree, config.without_facts().tree)
        return all(
            is_within(key, "optimizer") and isinstance(new, int | float) and not config.reads(key)
            for key, (_, new) in changed.items()
        )

    def try_optimizer(self, config: Config) -> None:
        """Raise if the optimizer or its schedule can't be built with that config's settings."""
        config, task = config.with_facts(**self.config.facts), self.components.task
        assert task.counter is not None
        epochs = epochs_in(self.data.loaders["train"], config.settings.trainer.epochs, task.counter)
        build_optimizers(config, self.components.model, task, epochs)

    @property
    def val_sets(self) -> dict[str, Loader]:
        return self.data.of_split("val") if can_evaluate(self.components.task, "val") else {}

    def _check_users_of_monitor(self, trainer: Trainer) -> None:
        """Early stopping and plateau schedulers need evaluations, and the monitor's direction."""
        hooks, monitor = self.config.settings.hooks, trainer.monitor
        plateaus = [
            section
            for name, section in optimizer_sections(self.config).items()
            if trainer.step.optimizers[name].follows_evaluations
        ]
        users = [section.scheduler_key for section in plateaus]
        if hooks.early_stop is not None and hooks.early_stop.patience is not None:
            users.append("hooks.early_stop.patience")
        section = hooks.ordered.get("evaluate")  # A user's own hook may stand in its place.
        off = not section or dict(section).get("unit") == "never"
        if users and monitor.metric in trainer.scores.val_directions and (off or not self.val_sets):
            cause = "hooks.evaluate is off" if off else "there is no validation data (split.val)"
            raise ConfigError(f"{users[0]} acts on evaluations, but {cause}.")
        for plateau in plateaus:
            key, mode = f"{plateau.scheduler_key}.mode", (plateau.scheduler or {}).get("mode")
            if mode not in (None, monitor.mode):
                raise ConfigError(
                    f"{key} is {mode}, but it follows {monitor.metric}, whose mode is "
                    f"{monitor.mode}. Leave {key} out, and choose the metric with monitor.metric."
                )


def summarise_model(config: Config) -> Graph:
    """The graph of a config's model, for `runner summary`. No run is made."""
    as_built = {"init_from": None, "trainer.channels_last": False, "loader.pack": False}
    with findings.recording():  # Failed checks don't stop a summary, which scores nothing.
        training = build_training(config.changed(as_built), with_hooks=False)
    task, model = training.components.task, training.components.model
    task.prepare(model, training.components.device)
    with explaining(training.data):
        return graph_of(model, task, training.data.loaders["train"])


def check_arguments(config: Config, names: tuple[str, ...]) -> None:
    """Catch a misspelt class or argument before any slow work."""
    builder = Builder(config)
    read_by_runner = {
        "optimizer": ["groups", "layer_decay"],
        "scheduler": ["unit"],
        "hooks": list(SCHEDULE),
    }
    for each in optimizer_sections(config).values() if "optimizers" in names else ():
        builder.check(each.key, each.optimizer, read_by_runner["optimizer"])
        builder.check(each.scheduler_key, each.scheduler, read_by_runner["scheduler"])
    for section in (name for name in names if name != "optimizers"):
        value = config.values[section]
        nodes = value if section in COLLECTIONS and isinstance(value, dict) else {"": value}
        for name, node in nodes.items():
            builder.check(f"{section}.{name}".rstrip("."), node, read_by_runner.get(section, ()))


def build_evaluators(config: Config) -> dict[str, Evaluator]:
    """The config's evaluators by name. `Scores` checks their types."""
    nodes = {name: node for name, node in config.settings.evaluators.items() if node is not None}
    return cast(dict[str, Evaluator], Builder(config).build("evaluators", nodes))


def _initialise(model: nn.Module, config: Config, splits: Splits, ranks: Ranks) -> Path | None:
    """Show a new model its data, and load the weights of `init_from`.

    Any submodule may have `fit_to_data(splits)`, which is called first, and
    `adapt_to_data(splits)`, which is called after `init_from` has replaced what was fitted.
    """
    _call_with_data(model, "fit_to_data", splits, config.settings.seed)
    if (source := config.settings.init_from) is None:
        # A sweep over init_from=null,RUN gives every trial the prefix.
        if config.settings.init_prefix and "init_from=null" not in config.overrides:
            findings.fail("unused_setting", "init_prefix has no effect without init_from.")
        return None
    file = load_initial_weights(model, source, config, splits, lazily=ranks.sharded)
    _call_with_data(model, "adapt_to_data", splits, config.settings.seed)
    return file


def _call_with_data(model: nn.Module, method: str, splits: Splits, seed: int) -> None:
    """Call `method` on the modules that have it, inner ones first, so that an outer one decides."""
    # A wrapper may expose its inner module's method, which must still be called only once.
    found = (getattr(module, method, None) for module in reversed(list(model.modules())))
    for call in dict.fromkeys(each for each in found if inspect.ismethod(each)):
        with rng.fork_rng(rng.derive_seed(seed, method)):
            call(splits)


def _check_task(task: Task, config: Config, data: RunData) -> None:
    """Warn if held-out rows would go unused, and stop if nothing would update the model."""
    if has_only_fit_step(task) and data.of_split("val") and config.settings.split.val:
        warn(
            f"{type(task).__name__} has no evaluate_batch, so nothing is validated. "
            "Add one, or set split.val=0 to train on the rows that are held out."
        )
    if any(config.settings.callbacks.values()) and not getattr(task, "takes_callbacks", False):
        raise ConfigError(
            f"{type(task).__name__} calls no `callbacks`. Write each as a runner.Hook, in `hooks`."
        )
    if not optimizer_sections(config) and not overrides(task, "own_optimizers"):
        raise ConfigError("There is no optimizer. Choose one, as with optimizer=adamw.")


def _shard(
    components: Components, data: RunData, hooks: Iterable[Hook | None], ranks: Ranks, is_new: bool
) -> None:
    """Shard the model for FSDP, after all that needs it whole: EMA, the checks, the summary.

    A hook that needs the whole model has the method `before_sharding(model, task, loader)`.
    """
    task, model, loader = components.task, components.model, data.loaders["train"]
    task.prepare(model, components.device)
    if is_new:
        ModelTrial(model, task, loader).check(bool(data.of_split("val")))
        for hook in hooks:
            if before_sharding := getattr(hook, "before_sharding", None):
                before_sharding(model, task, loader)

    def trial() -> None:
        batch = loader.sample()[0]
        with untouched(model, batch), keeping_attributes(task), evaluating(model):
            next(in_halves(lambda part: try_batch(task, model, part), batch))

    ranks.shard([*dict.fromkeys([model, validation_model(task, model)])], trial)


def schedule_of(section: sections.ScheduleSettings) -> Schedule:
    return Schedule(section.every, section.unit, section.start)


def _build_hooks(config: Config, model: nn.Module, is_main: bool) -> dict[str, Hook | None]:
    """The config's hooks, except `checkpoint`, `worst` and `baselines`. None means off."""
    builder = Builder(config)
    hooks: dict[str, Hook | None] = {"evaluate": None, "log": None}
    for name, section in config.settings.hooks.ordered.items():
        key = f"hooks.{name}"
        match section:
            case sections.EvaluateSettings():
                schedule, given = schedule_of(section), config.settings.model
                is_loaded = any(getattr(part, "name_or_path", "") for part in model.modules())
                is_pretrained = given.get("pretrained", is_loaded or given.get("weights"))
                is_trained = config.settings.init_from or is_pretrained
                if is_trained and section.start is None and not predates_checks(config.edition):
                    schedule = replace(schedule, start=0)
                hooks[name] = Evaluate(schedule, section.batches)
            case sections.LogSettings():
                hooks[name] = Log(schedule_of(section), section.grad_norm)
            case sections.EarlyStopSettings():
                hooks[name] = EarlyStop(section.patience, section.min_delta, section.baseline)
            case sections.SummarySettings():  # In every process: a task may exchange tensors.
                hooks[name] = Summary(section.depth)
            case dict() if is_main or not _is_main_only(builder.target(key, section)):
                hook = _own_hook(builder, key, section)
                hooks[name] = hook if is_main or not _is_main_only(hook) else None
    for name, node in config.settings.loggers.items():
        if node is not None and is_main:
            key = f"loggers.{name}"
            hooks[key] = _require_hook(key, builder.build(key, node))
    return hooks


def _is_main_only(hook_or_class: object) -> bool:
    return getattr(hook_or_class, "main_process_only", False)


def _own_hook(builder: Builder, key: str, node: Node) -> Hook:
    """Build a user's hook. `every`, `unit` and `start` set its schedule, unless it takes them."""
    parameters = parameters_of(builder.target(key, node))[0]
    timing = {name: node[name] for name in SCHEDULE if name in node and name not in parameters}
    arguments = {name: value for name, value in node.items() if name not in timing}
    schedule = replace(Schedule(), **timing)  # type: ignore[arg-type]
    with rng.fork_rng(rng.derive_seed(builder.config.settings.seed, key)):
        hook = _require_hook(key, builder.build(key, arguments, schedule=schedule))
    if timing:
        hook.schedule = replace(hook.schedule or Schedule(), **timing)  # type: ignore[arg-type]
    return hook


def _require_hook(key: str, hook: object) -> Hook:
    if not isinstance(hook, Hook):
        raise ConfigError(f"{key} must be a subclass of runner.Hook, not {type(hook).__name__}.")
    return hook
