"""`trainer.recompute`: finding the modules that it names."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch
from torch import nn

from runner.engine.recompute import Recomputed
from runner.errors import ConfigError, did_you_mean
from runner.integrations.hf.lora import PREFIX


def recompute(model: nn.Module, patterns: list[str], device: torch.device) -> None:
    """A pattern fits a module's name or its class. One inside another that fits is left alone."""
    for pattern in patterns:
        if not any(_outermost(model, "", [pattern])):
            lists = [n for n, each in model.named_modules() if isinstance(each, nn.ModuleList)]
            known = [f"{name.removeprefix(PREFIX)}.*" for name in lists]
            known += [name for name, _ in model.named_children()]
            known += [type(module).__name__ for module in list(model.modules())[1:]]
            raise ConfigError(
                f"trainer.recompute has '{pattern}', which matches no module. "
                + did_you_mean(pattern, dict.fromkeys(known))
            )
    for module in dict.fromkeys(module for _, module in _outermost(model, "", patterns)):
        Recomputed(module, device).install()


def _outermost(
    module: nn.Module, path: str, patterns: list[str]
) -> Iterator[tuple[str, nn.Module]]:
    for own, child in module.named_children():
        name = f"{path}{own}"
        names = (name, name.removeprefix(PREFIX), type(child).__name__)
        if not any(fnmatchcase(each, pattern) for each in names for pattern in patterns):
            yield from _outermost(child, f"{name}.", patterns)
        elif type(child).forward is nn.Module.forward:  # A list of layers is never called itself.
            yield from _outermost(child, f"{name}.", ["*"])
        else:
            yield name, child
