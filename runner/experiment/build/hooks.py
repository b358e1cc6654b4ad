"""The hooks and loggers that a config asks for."""

from dataclasses import replace
from typing import Any

from runner.common import rng
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.schema import SCHEDULE
from runner.engine.hook import Hook
from runner.engine.schedule import Schedule
from runner.errors import ConfigError
from runner.hooks import EarlyStop, Evaluate, Log, Summary


def schedule_of(node: dict[str, Any], base: Schedule | None = None) -> Schedule:
    return replace(base or Schedule(), **{key: node[key] for key in SCHEDULE if key in node})


def build_hooks(config: Config, is_main: bool) -> dict[str, Hook | None]:
    """All but the checkpoint hook, which needs the run's folder."""
    builder = Builder(config)
    hooks: dict[str, Hook | None] = {"evaluate": None, "log": None}
    for name, node in config["hooks"].items():
        if node is None:
            continue
        if "_target_" in node:
            key = f"hooks.{name}"
            if is_main or not getattr(builder.target(key, node), "main_process_only", False):
                hook = _own_hook(builder, key, node)
                hooks[name] = hook if is_main or not hook.main_process_only else None
        elif name in ("evaluate", "log"):
            hooks[name] = (Evaluate if name == "evaluate" else Log)(schedule_of(node))
        elif name == "early_stop":
            hooks[name] = EarlyStop(**node)
        elif name == "summary":  # In every process: a user's task may exchange tensors.
            hooks[name] = Summary(**node)
    for name, node in config["loggers"].items():
        if node is not None and is_main:
            hooks[f"loggers.{name}"] = builder.build(f"loggers.{name}", node)
    return hooks


def _own_hook(builder: Builder, key: str, node: dict[str, Any]) -> Hook:
    """`every`, `unit` and `start` make its schedule, unless its constructor wants them itself."""
    parameters = parameters_of(builder.target(key, node))[0]
    timing = {name: node[name] for name in SCHEDULE if name in node and name not in parameters}
    arguments = {name: value for name, value in node.items() if name not in timing}
    with rng.fork_rng(rng.derive_seed(builder.config["seed"], key)):
        hook = builder.build(key, arguments, schedule=schedule_of(timing))
    if not isinstance(hook, Hook):
        raise ConfigError(f"{key} must be a subclass of runner.Hook, not {type(hook).__name__}.")
    if timing:
        hook.schedule = schedule_of(timing, hook.schedule)
    return hook
