"""What a LightningModule has that runner would not honour, named before training."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from runner.common.signatures import signature
from runner.errors import ConfigError, warn
from runner.integrations.lightning.classes import is_module, own_classes, own_methods
from runner.integrations.lightning.stand_in import TrainerStandIn

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

_MODES = "runner switches the modes itself"
_NOT_CALLED = {
    "configure_callbacks": "write a callback as a runner.Hook",
    "configure_sharded_model": "use configure_model",
    "log": "runner has its own",
    "optimizers": "runner has its own",
    "on_validation_model_eval": _MODES,
    "on_validation_model_train": _MODES,
    "on_test_model_eval": _MODES,
    "on_test_model_train": _MODES,
    "training_epoch_end": "since Lightning 2, use on_train_epoch_end",
    "validation_epoch_end": "since Lightning 2, use on_validation_epoch_end",
    "test_epoch_end": "since Lightning 2, use on_test_epoch_end",
    **dict.fromkeys(
        ("training_step_end", "validation_step_end", "test_step_end", "tbptt_split_batch"),
        "nor does Lightning 2",
    ),
    **dict.fromkeys(("on_epoch_start", "on_epoch_end"), "nor does Lightning 2"),
}


def check_module(module: LightningModule, ignore: Collection[str]) -> None:
    name, own = type(module).__name__, own_methods(module)
    if not is_module(module):
        raise ConfigError(
            f"task=lightning needs a LightningModule, but the model is {name}. "
            "Name yours with model._target_, or choose another task."
        )
    if missing := [each for each in ("training_step", "configure_optimizers") if each not in own]:
        raise ConfigError(f"{name} has no {' and no '.join(missing)}.")
    in_class = own_methods(type(module))
    if idle := [hook for hook in _NOT_CALLED if hook in in_class and hook not in ignore]:
        listed = "".join(f"\n  {hook}: {_NOT_CALLED[hook]}" for hook in idle)
        raise ConfigError(
            f"{name} has methods that runner doesn't call:{listed}\n"
            f"To train without them: 'task.ignore=[{','.join([*ignore, *idle])}]'"
        )
    for step in own & {"training_step", "validation_step", "test_step"}:
        arguments = signature(getattr(module, step)).parameters
        for argument in arguments.keys() & {"dataloader_iter", "optimizer_idx", "hiddens"}:
            raise ConfigError(
                f"{name}.{step} takes {argument}, but runner gives it only a batch and its index."
            )
    warn_of_trainer_attributes(module)


def warn_of_trainer_attributes(holder: object) -> None:
    """Only a warning, as the line that reads one may never run."""
    read: set[str] = set()
    for kind in own_classes(holder):
        for method in filter(inspect.isfunction, vars(kind).values()):
            with suppress(OSError):
                found = re.findall(r"self\.trainer\.(\w+)", inspect.getsource(method))
                read |= set(found) & set(inspect.unwrap(method).__code__.co_names)
    if lacking := sorted(name for name in read if not hasattr(TrainerStandIn, name)):
        warn(
            f"{type(holder).__name__} uses self.trainer.{', .'.join(lacking)}, which runner lacks. "
            "The run will fail if it gets there."
        )
