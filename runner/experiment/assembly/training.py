"""Everything that training needs, built in the order in which each part needs the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from runner.common import findings
from runner.common.counter import Counter
from runner.common.graph_record import Graph
from runner.config import Config
from runner.config.instantiate import Builder, make_importable
from runner.config.schema import COLLECTIONS, FACTS, SCHEDULE
from runner.distributed.ranks import Ranks
from runner.domains.tables.model.fitting import fit_inputs, widen_inputs, with_tabular_fact
from runner.engine.checks import epochs_in
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook, RunInfo
from runner.engine.model_mistakes import ModelTrial
from runner.engine.monitor import Monitor
from runner.engine.trainer import Trainer
from runner.engine.trial import keeping_attributes, try_batch
from runner.errors import ConfigError, warn
from runner.evaluators import Evaluator
from runner.experiment.assembly.classes import check_positive_class
from runner.experiment.assembly.data import RunData, make_loaders, read_data
from runner.experiment.assembly.facts import agreed_facts, find_facts, with_task_fact
from runner.experiment.assembly.hooks import build_hooks
from runner.experiment.assembly.model import Components, build_components, set_up_device
from runner.experiment.assembly.optimizers import build_optimizers, optimizer_sections
from runner.experiment.assembly.warm_start import Initial, WarmStart, load_initial_weights
from runner.experiment.diagnosis import explaining
from runner.experiment.model_files import from_run_folder
from runner.experiment.saved import SavedRun
from runner.graph import untouched
from runner.hooks.summary import Summary, graph_of
from runner.loading import Loader
from runner.loading.by_rank import has_own_rows
from runner.optim.scheduled import ScheduledOptimizer
from runner.store.migrations import upgraded_runtime
from runner.store.records import Runtime
from runner.tasks import Task
from runner.tasks.inspection import can_evaluate, has_only_fit_step, validation_model


@dataclass(frozen=True)
class Training:
    config: Config
    """With the facts filled in."""
    ranks: Ranks
    data: RunData
    components: Components
    optimizers: dict[str, ScheduledOptimizer]
    """Empty if the task makes its own."""
    hooks: dict[str, Hook | None]
    """Those that the config names, apart from the ones that need a run's folder."""
    initial: Initial | None = None
    is_new: bool = True

    def trainer(self, hooks: Mapping[str, Hook | None], run: RunInfo | None = None) -> Trainer:
        settings, components = self.config.settings, self.components
        # With no hook of the user's, only an evaluation could bring the monitored value.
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
            trainer.check(
                self.data.loaders["train"], settings.facts.total_steps, bool(self.val_sets)
            )
        return trainer

    @property
    def val_sets(self) -> dict[str, Loader]:
        return self.data.of_split("val") if can_evaluate(self.components.task, "val") else {}

    def _check_users_of_monitor(self, trainer: Trainer) -> None:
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


def as_given(val_sets: dict[str, Loader]) -> Loader | dict[str, Loader] | None:
    """Validation sets in the form that `Trainer.fit` takes."""
    named = {name.removeprefix("val/"): loader for name, loader in val_sets.items()}
    return val_sets.get("val", named or None)


def build_training(
    config: Config,
    ranks: Ranks | None = None,
    *,
    resumed: SavedRun | None = None,
    built_data: object = None,
    with_hooks: bool = True,
    runtime: Runtime | None = None,
) -> Training:
    """For a new run, or with the splits, facts and runtime of a `resumed` one.

    `built_data` is what the `data` section builds, if the caller has that already. `runtime`
    is what the `auto` settings of a new run are to come to.
    """
    make_importable()
    ranks = ranks or Ranks()
    if resumed:
        config = from_run_folder(config, resumed.folder)
    check_arguments(
        config, ("model", "data", "task", "optimizer", "optimizers", "scheduler", *COLLECTIONS)
    )
    device = set_up_device(config, ranks)
    if not resumed:
        config = with_task_fact(config.with_facts(**dict.fromkeys(FACTS)))
    with ranks.main_first():
        splits, rows = read_data(config, resumed.split_rows() if resumed else None, built_data)
    config = with_tabular_fact(config, splits)
    shards = resumed.record["data"].get("shards", 1) if resumed else None
    data = RunData(splits, rows, make_loaders(splits, config, device, ranks, shards))
    budget = config.settings.trainer
    per_epoch = data.loaders["train"].steps_per_epoch(budget.accumulate)
    counter = Counter(per_epoch, epochs=budget.epochs, steps=budget.steps)
    facts = (
        {} if resumed else find_facts(splits, data.sample, config, data.loaders["train"].options)
    )
    if facts and any(map(has_own_rows, data.loaders.values())):
        facts = agreed_facts(facts, splits, ranks)
    if facts and (old := WarmStart.of(config)):
        facts |= old.facts(splits)
    config = config.with_facts(total_steps=counter.total_steps, **facts)
    earlier = upgraded_runtime(resumed.record) if resumed else runtime
    components = build_components(config, device, counter, ranks, data, earlier)
    initial = None
    if not resumed:
        fit_inputs(components.model, splits)
        initial = load_initial_weights(components.model, config, splits, lazily=ranks.sharded)
        if initial:
            widen_inputs(components.model, splits)
        check_positive_class(config, components.task, splits)
    task = components.task
    is_idle = has_only_fit_step(task)
    if is_idle and data.of_split("val") and config.settings.split.val:
        warn(
            f"{type(components.task).__name__} has no evaluate_batch, so nothing is validated. "
            "Add one, or set split.val=0 to train on the rows that are held out."
        )
    if (
        not optimizer_sections(config)
        and type(components.task).own_optimizers is Task.own_optimizers
    ):
        raise ConfigError("There is no optimizer. Choose one, as with optimizer=adamw.")
    hooks = build_hooks(config, ranks.is_main) if with_hooks else {}
    if ranks.sharded:
        _shard(components, data, None if resumed else hooks, ranks)
    epochs = epochs_in(data.loaders["train"], budget.epochs, counter)
    optimizers = build_optimizers(config, components.model, components.task, epochs)
    return Training(config, ranks, data, components, optimizers, hooks, initial, not resumed)


def summarise_model(config: Config) -> Graph:
    as_built = config.changed(
        {"init_from": None, "trainer.channels_last": False, "loader.pack": False}
    )
    with findings.recording():  # A summary has no score to get wrong.
        training = build_training(as_built, with_hooks=False)
    task, model = training.components.task, training.components.model
    task.prepare(model, training.components.device)
    with explaining(training.data):
        return graph_of(model, task, training.data.loaders["train"])


def _shard(
    components: Components, data: RunData, hooks: Mapping[str, Hook | None] | None, ranks: Ranks
) -> None:
    """A sharded model can't be copied for EMA, tried or summarised, so those come first.

    `hooks` is None for a resumed run.
    """
    task, model = components.task, components.model
    task.prepare(model, components.device)
    if hooks is not None:
        ModelTrial(model, task, data.loaders["train"]).check(bool(data.of_split("val")))
    for hook in (hooks or {}).values():
        if isinstance(hook, Summary):
            hook.summarise(model, task, data.loaders["train"])

    def trial() -> None:
        batch = data.loaders["train"].sample()[0]
        with untouched(model, batch), keeping_attributes(task), evaluating(model):
            try_batch(task, model, batch)

    ranks.shard([*dict.fromkeys([model, validation_model(task, model)])], trial)


def check_arguments(config: Config, sections: tuple[str, ...]) -> None:
    """Catch a misspelt class or argument before any slow work."""
    builder = Builder(config)
    read_by_runner = {"optimizer": ["groups"], "scheduler": ["unit"], "hooks": list(SCHEDULE)}
    for each in optimizer_sections(config).values() if "optimizers" in sections else ():
        builder.check(each.key, each.optimizer, read_by_runner["optimizer"])
        builder.check(each.scheduler_key, each.scheduler, read_by_runner["scheduler"])
    for section in (section for section in sections if section != "optimizers"):
        value = config.values[section]
        nodes = value if section in COLLECTIONS and isinstance(value, dict) else {"": value}
        for name, node in nodes.items():
            builder.check(f"{section}.{name}".rstrip("."), node, read_by_runner.get(section, ()))


def build_evaluators(config: Config) -> dict[str, Evaluator]:
    """`Scores` checks that they are evaluators."""
    nodes = {name: node for name, node in config.settings.evaluators.items() if node is not None}
    return cast(dict[str, Evaluator], Builder(config).build("evaluators", nodes))
