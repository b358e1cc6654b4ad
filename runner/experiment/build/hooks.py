"""The hooks and loggers that a config asks for."""

from dataclasses import replace

from runner.common import rng
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.schema import SCHEDULE
from runner.config.settings import Node, ScheduleSettings
from runner.engine.hook import Hook
from runner.engine.schedule import Schedule
from runner.errors import ConfigError
from runner.hooks import EarlyStop, Evaluate, Log, Summary


def schedule_of(section: ScheduleSettings) -> Schedule:
    return Schedule(section.every, section.unit, section.start)


def build_hooks(config: Config, is_main: bool) -> dict[str, Hook | None]:
    """All but `checkpoint` and `worst`, which need a run's folder. None switches a default off."""
    builder, sections = Builder(config), config.settings.hooks
    stop = sections.early_stop
    built_in = {
        "evaluate": sections.evaluate and Evaluate(schedule_of(sections.evaluate)),
        "log": sections.log and Log(schedule_of(sections.log)),
        "early_stop": stop and EarlyStop(stop.patience, stop.min_delta, stop.baseline),
        # In every process, as a user's task may exchange tensors with the others.
        "summary": sections.summary and Summary(sections.summary.depth),
    }
    hooks: dict[str, Hook | None] = {"evaluate": None, "log": None}
    for name, node in sections.ordered.items():
        key = f"hooks.{name}"
        if hook := built_in.get(name):
            hooks[name] = hook
        elif isinstance(node, dict) and (
            is_main or not getattr(builder.target(key, node), "main_process_only", False)
        ):
            hook = _own_hook(builder, key, node)
            hooks[name] = hook if is_main or not hook.main_process_only else None
    for name, node in config.settings.loggers.items():
        if node is not None and is_main:
            key = f"loggers.{name}"
            hooks[key] = _require_hook(key, builder.build(key, node))
    return hooks


def _own_hook(builder: Builder, key: str, node: Node) -> Hook:
    """`every`, `unit` and `start` make its schedule, unless its constructor wants them itself."""
    parameters = parameters_of(builder.target(key, node))[0]
    timing = {name: node[name] for name in SCHEDULE if name in node and name not in parameters}
    arguments = {name: value for name, value in node.items() if name not in timing}

    def timed(base: Schedule | None) -> Schedule:
        return replace(base or Schedule(), **timing)  # type: ignore[arg-type]

    with rng.fork_rng(rng.derive_seed(builder.config.settings.seed, key)):
        hook = _require_hook(key, builder.build(key, arguments, schedule=timed(None)))
    if timing:
        hook.schedule = timed(hook.schedule)
    return hook


def _require_hook(key: str, hook: object) -> Hook:
    if not isinstance(hook, Hook):
        raise ConfigError(f"{key} must be a subclass of runner.Hook, not {type(hook).__name__}.")
    return hook
