"""Recognising Lightning's classes, and what a user's subclass adds to them, by their names."""

from importlib import import_module

from runner.common.types import ModelOutput

_PACKAGES = ("lightning", "pytorch_lightning")
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _is_lightnings(kind: type) -> bool:
    package, *inner = kind.__module__.split(".")
    return package in _PACKAGES and "demos" not in inner


def _classes(value: object) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__


def stock_names(value: object) -> set[str]:
    """The names of the value's classes that are Lightning's."""
    return {kind.__name__ for kind in _classes(value) if _is_lightnings(kind)}


def from_lightning(value: object, path: str) -> ModelOutput:
    """Import `loggers.WandbLogger`, say, from the one of Lightning's packages that `value` uses."""
    is_older = any(kind.__module__.startswith("pytorch_lightning.") for kind in _classes(value))
    module, _, name = path.rpartition(".")
    package = "pytorch_lightning" if is_older else "lightning.pytorch"
    return getattr(import_module(f"{package}.{module}".rstrip(".")), name)


def is_module(value: object) -> bool:
    return "LightningModule" in stock_names(value)


def is_datamodule(value: object) -> bool:
    return "LightningDataModule" in stock_names(value)


def makes_loaders(value: object) -> bool:
    return is_datamodule(value) or is_module(value)


def is_metric(value: object) -> bool:
    return any(k.__module__ == "torchmetrics.metric" for k in _classes(value))


def is_module_or_metric(value: object) -> bool:
    return is_metric(value) or is_module(value)


def own_classes(value: object) -> list[type]:
    """The value's classes that are neither Lightning's nor torch's."""
    return [
        kind
        for kind in _classes(value)
        if not _is_lightnings(kind)
        and kind.__module__.partition(".")[0] not in ("torch", "builtins")
    ]


def own_methods(value: object) -> set[str]:
    """The names that the user has defined. As in Lightning, `test_step = None` removes one."""
    holders = own_classes(value) if isinstance(value, type) else [*own_classes(value), value]
    named = {name: each for holder in reversed(holders) for name, each in vars(holder).items()}
    return {name for name in named if named[name] is not None}


def trains_itself(value: object) -> bool:
    return is_module(value) and "training_step" in own_methods(value)


def choose_task(model: object) -> str | None:
    return "lightning" if trains_itself(model) else None
