"""Recognising Lightning's classes, and what a user's subclass adds to them, by their names."""

_PACKAGES = ("lightning", "pytorch_lightning")
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _is_lightnings(kind: type) -> bool:
    package, *inner = kind.__module__.split(".")
    return package in _PACKAGES and "demos" not in inner


def _classes(value: object) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__


def is_module(value: object) -> bool:
    return any(k.__name__ == "LightningModule" and _is_lightnings(k) for k in _classes(value))


def is_datamodule(value: object) -> bool:
    return any(k.__name__ == "LightningDataModule" and _is_lightnings(k) for k in _classes(value))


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
