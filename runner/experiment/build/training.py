"""Everything that training needs, built in the order in which each part needs the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from runner.config import Config
from runner.config.instantiate import Builder, make_importable
from runner.config.schema import COLLECTIONS, FACTS, SCHEDULE
from runner.distributed.ranks import Ranks
from runner.engine.counter import Counter
from runner.engine.hook import Hook, RunInfo
from runner.engine.monitor import Monitor
from runner.engine.optimizers import ScheduledOptimizer
from runner.engine.trainer import Trainer
from runner.errors import ConfigError
from runner.evaluators import Evaluator
from runner.experiment.build.data import RunData, make_loaders, read_data
from runner.experiment.build.facts import find_facts, with_task_fact
from runner.experiment.build.hooks import build_hooks
from runner.experiment.build.model import Components, build_components, set_up_device
from runner.experiment.build.optimizers import build_optimizers
from runner.experiment.build.weights import load_initial_weights
from runner.experiment.pretrained import from_run_folder
from runner.experiment.saved import SavedRun
from runner.hooks.summary import Summary


@dataclass(frozen=True)
class Training:
    config: Config
    """With the facts filled in."""
    ranks: Ranks
    data: RunData
    components: Components
    optimizers: dict[str, ScheduledOptimizer]
    hooks: dict[str, Hook | None]
    """Those that the config names, apart from the ones that need a run's folder."""

    def trainer(self, hooks: Mapping[str, Hook | None], run: RunInfo | None = None) -> Trainer:
        settings, components = self.config.settings, self.components
        trainer = Trainer(
            components.model,
            task=components.task,
            optimizer=self.optimizers,
            evaluators=build_evaluators(self.config),
            hooks=hooks,
            monitor=Monitor(settings.monitor.metric, settings.monitor.mode),
            seed=settings.seed,
            accumulate=settings.trainer.accumulate,
            device=components.device,
            precision=settings.trainer.precision,
            compile=settings.trainer.compile,
            frozen=components.frozen,
            ranks=self.ranks,
            run=run,
            classes=self.data.splits.classes,
        )
        self._check_users_of_evaluations(trainer.monitor)
        return trainer

    def _check_users_of_evaluations(self, monitor: Monitor) -> None:
        hooks, scheduler = self.config.settings.hooks, self.config.settings.scheduler or {}
        has_plateau = any(each.unit == "evaluation" for each in self.optimizers.values())
        has_patience = hooks.early_stop is not None and hooks.early_stop.patience is not None
        section = hooks.ordered.get("evaluate")  # A user's own hook may stand in its place.
        off = not section or dict(section).get("unit") == "never"
        if (has_plateau or has_patience) and (off or "val" not in self.data.loaders):
            key = "scheduler" if has_plateau else "hooks.early_stop.patience"
            cause = "hooks.evaluate is off" if off else "there is no validation data (split.val)"
            raise ConfigError(f"{key} acts on evaluations, but {cause}.")
        if has_plateau and scheduler.get("mode") not in (None, monitor.mode):
            raise ConfigError(
                f"scheduler.mode is {scheduler['mode']}, but it follows {monitor.metric}, "
                f"whose mode is {monitor.mode}. Leave scheduler.mode out, and choose the metric "
                "with monitor.metric."
            )


def build_training(
    config: Config,
    ranks: Ranks | None = None,
    *,
    resumed: SavedRun | None = None,
    built_data: object = None,
    with_hooks: bool = True,
) -> Training:
    """For a new run, or with the splits, facts and runtime of a `resumed` one.

    `built_data` is what the `data` section builds, if the caller has that already.
    """
    make_importable()
    ranks = ranks or Ranks()
    if resumed:
        config = from_run_folder(config, resumed.folder)
    check_arguments(config, ("model", "data", "task", "optimizer", "scheduler", *COLLECTIONS))
    device = set_up_device(config, ranks)
    if not resumed:
        config = with_task_fact(config.with_facts(**dict.fromkeys(FACTS)))
    with ranks.main_first():
        splits, rows = read_data(config, resumed.split_rows() if resumed else None, built_data)
    data = RunData(splits, rows, make_loaders(splits, config, device, ranks))
    budget = config.settings.trainer
    per_epoch = data.loaders["train"].steps_per_epoch(budget.accumulate)
    counter = Counter(per_epoch, epochs=budget.epochs, steps=budget.steps)
    facts = {} if resumed else find_facts(splits, data.sample, config)
    config = config.with_facts(total_steps=counter.total_steps, **facts)
    earlier = resumed.record if resumed else None
    components = build_components(config, device, counter, ranks, data, earlier)
    if not resumed:
        load_initial_weights(components.model, config)
    hooks = build_hooks(config, ranks.is_main) if with_hooks else {}
    if ranks.sharded:
        _shard(components, data, hooks, ranks)
    optimizers = build_optimizers(config, components.model)
    return Training(config, ranks, data, components, optimizers, hooks)


def _shard(
    components: Components, data: RunData, hooks: Mapping[str, Hook | None], ranks: Ranks
) -> None:
    """A sharded model can't be copied for EMA, nor summarised, so both come first."""
    task, model = components.task, components.model
    task.prepare(model, components.device)
    for hook in hooks.values():
        if isinstance(hook, Summary):
            hook.summarise(model, task, data.loaders["train"])
    for each in dict.fromkeys([model, task.validation_model(model)]):
        ranks.shard(each)


def check_arguments(config: Config, sections: tuple[str, ...]) -> None:
    """Catch a misspelt class or argument before any slow work."""
    builder = Builder(config)
    read_by_runner = {"optimizer": ["groups"], "scheduler": ["unit"], "hooks": list(SCHEDULE)}
    for section in sections:
        value = config.values[section]
        nodes = value if section in COLLECTIONS and isinstance(value, dict) else {"": value}
        for name, node in nodes.items():
            builder.check(f"{section}.{name}".rstrip("."), node, read_by_runner.get(section, ()))


def build_evaluators(config: Config) -> dict[str, Evaluator]:
    """`Scores` checks that they are evaluators."""
    nodes = {name: node for name, node in config.settings.evaluators.items() if node is not None}
    return cast(dict[str, Evaluator], Builder(config).build("evaluators", nodes))
