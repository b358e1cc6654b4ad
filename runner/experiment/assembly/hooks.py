"""The hooks and loggers that a config asks for."""

from dataclasses import replace

from runner.common.tensors import rng
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.schema import SCHEDULE
from runner.config.settings import (
    EarlyStopSettings,
    EvaluateSettings,
    LogSettings,
    Node,
    ScheduleSettings,
    SummarySettings,
)
from runner.engine.hook import Hook, Schedule
from runner.errors import ConfigError
from runner.hooks import EarlyStop, Evaluate, Log, Summary


def schedule_of(section: ScheduleSettings) -> Schedule:
    return Schedule(section.every, section.unit, section.start)


def build_hooks(config: Config, is_main: bool) -> dict[str, Hook | None]:
    """All but `checkpoint` and `worst`, which need a run's folder. None switches a default off."""
    builder = Builder(config)
    hooks: dict[str, Hook | None] = {"evaluate": None, "log": None}
    for name, section in config.settings.hooks.ordered.items():
        key = f"hooks.{name}"
        match section:
            case EvaluateSettings():
                hooks[name] = Evaluate(schedule_of(section), section.batches)
            case LogSettings():
                hooks[name] = Log(schedule_of(section), section.grad_norm)
            case EarlyStopSettings():
                hooks[name] = EarlyStop(section.patience, section.min_delta, section.baseline)
            case SummarySettings():  # In every process, as a user's task may exchange tensors.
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
