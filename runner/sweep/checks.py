"""Finding mistakes before any trial starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner.common import findings
from runner.common.processes.imports import importing
from runner.common.secrets import hide
from runner.common.status import Direction
from runner.common.trees import Tree, differences, dotted, is_within, lookup, subtree
from runner.common.words import first_few
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.imports import make_importable
from runner.config.instantiate import Builder
from runner.config.schema import COLLECTIONS
from runner.errors import ConfigError, UserError
from runner.sweep.objectives import directions_of
from runner.sweep.plan import in_setting
from runner.sweep.space import Combination

Example = tuple[Combination, Config]
_SECTIONS = ("model", "data", "task", "optimizer", "scheduler")
_LOSS_ARGUMENTS = ("target_transform", "weight")
"""Any reader's arguments that change the loss. A reader may list others in `loss_arguments`."""


@contextmanager
def only_user_errors(combination: Combination, config: Config) -> Iterator[None]:
    """Only a UserError stops the sweep. Any other exception is left for its trial to fail with."""
    try:
        yield
    except UserError as error:
        raise ConfigError(hide(in_setting(error, combination), config.environment)) from None
    except (Exception, SystemExit):
        return


def check_configs(examples: Sequence[Example]) -> tuple[str, Direction]:
    """Check classes, arguments and the monitored metric. Returns that metric and its mode."""
    with importing():
        from runner.experiment.assembly.optimizers import optimizer_sections
        from runner.experiment.assembly.training import check_arguments

    make_importable()
    seen: set[str] = set()
    monitors: dict[tuple[str, Direction], None] = {}

    def is_new(*values: object) -> bool:
        count = len(seen)
        seen.add(repr(values))
        return len(seen) > count

    for combination, config in examples:
        with only_user_errors(combination, config):
            for name in (*_SECTIONS, "optimizers", *COLLECTIONS):
                if is_new(name, config.values[name]):
                    check_arguments(config, (name,))
            nodes = {name: config.values[name] for name in _SECTIONS}
            for each in optimizer_sections(config).values():
                nodes |= {each.key: each.optimizer, each.scheduler_key: each.scheduler}
            for key, node in nodes.items():
                if isinstance(node, dict) and is_new("types", key, node):
                    _check_types(config, key, node)
            if is_new(config.settings.monitor, config.settings.evaluators):
                monitors.setdefault(_monitor(config))
    if len(monitors) > 1:
        said = " and ".join(f"{metric} ({mode})" for metric, mode in monitors)
        raise ConfigError(
            f"The trials monitor {said}, so they can't be ranked. Set monitor.metric."
        )
    monitor = examples[0][1].settings.monitor
    if monitor.metric.endswith("/loss"):
        _check_losses_compare([config for _, config in examples], monitor.metric)
    return next(iter(monitors), (monitor.metric, "max" if monitor.mode == "max" else "min"))


def _check_losses_compare(configs: Sequence[Config], metric: str) -> None:
    definitions = [_definition_of_loss(config, metric) for config in configs]
    keys = {key for each in definitions for key in differences(definitions[0], each)}
    if keys:
        with findings.allow(*configs[0].settings.allow):
            findings.fail(
                "unlike_losses",
                f"The trials differ in {first_few(sorted(keys))}, so their {metric} values don't "
                "compare. Rank them by a metric that they share, with monitor.metric=val/NAME.",
            )


def _definition_of_loss(config: Config, metric: str) -> Tree:
    """The settings that decide what the monitored loss measures."""
    from runner.tasks import Task

    task, is_training = subtree(config.shown, "task"), metric.startswith("train/")
    reader = None
    with only_user_errors((), config):
        reader = Builder(config).target("data", config.settings.data)
    names = getattr(reader, "loss_arguments", _LOSS_ARGUMENTS)
    scale = {f"data.{name}": lookup(config.shown, ("data", name), None) for name in names}
    if task.get("val_loss") and not is_training:
        return scale | {"task.loss": task["val_loss"]}
    kind = None
    with only_user_errors((), config):
        kind = Builder(config).target("task", config.settings.task)
    is_own = getattr(kind, "fit_batch", Task.fit_batch) is not Task.fit_batch
    if is_own and (is_training or getattr(kind, "evaluate_batch", None) is Task.evaluate_batch):
        # The task computes the loss itself, so any of its own arguments may scale a term.
        usual = parameters_of(Task)[0].keys() - {"loss"}
        usual |= _names_in(kind, "own_optimizers", "fit_step") - _names_in(kind, "fit_batch")
        return scale | {"task": {key: task[key] for key in task.keys() - usual}}
    return scale | {"task.loss": task.get("loss")}


def _names_in(kind: object, *methods: str) -> set[str]:
    """The attributes that these methods read."""
    found = (getattr(getattr(kind, name, None), "__code__", None) for name in methods)
    return {name for code in found if code for name in code.co_names}


def _check_types(config: Config, key: str, node: Tree) -> None:
    plain = {
        name: value
        for name, value in node.items()
        if "_target_" not in repr(value)
        and not any(is_within(dotted(path), f"{key}.{name}") for path in config.waiting)
    }
    builder = Builder(config)
    builder.keywords(key, plain, builder.target(key, node))


def _monitor(config: Config) -> tuple[str, Direction]:
    from runner.engine.monitor import Monitor

    monitor = Monitor(config.settings.monitor.metric, config.settings.monitor.mode)
    is_known = monitor.mode != "auto" or monitor.metric.endswith("/loss")
    if not (is_known and any(path[0] == "evaluators" for path in config.waiting)):
        monitor.resolve_mode(_declared(config))
    return monitor.metric, monitor.direction


def check_objectives(
    examples: Sequence[Example], metric: str, mode: Direction
) -> dict[str, Direction]:
    """The direction of each of `sweep.objectives`. `metric` is the monitored one."""
    found: dict[str, Direction] = {}
    for combination, config in examples if examples[0][1].settings.sweep.objectives else ():
        declared: dict[str, Direction | None] = {}
        with only_user_errors(combination, config):
            declared = _declared(config)
        found = directions_of(config.settings, declared | {metric: mode})
    return found


def _declared(config: Config) -> dict[str, Direction | None]:
    from runner.engine.evaluation import Scores
    from runner.experiment.assembly.training import build_evaluators

    if any(path[0] == "evaluators" for path in config.waiting):
        # A metric's direction doesn't depend on the number of classes.
        config = config.with_facts(outputs=1000, features=1, input_shape=[1], total_steps=1)
    return Scores(build_evaluators(config)).val_directions | {"train/loss": "min"}
