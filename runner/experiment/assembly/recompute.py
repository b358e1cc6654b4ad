"""`trainer.recompute`: finding the modules that it names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.common.tensors import rng
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ConfigError, did_you_mean
from runner.integrations.hf.lora import PREFIX

Buffers = dict[tuple[nn.Module, str], Tensor]


class Recomputed:
    """Stands for a module's `forward`, so that the names of its parameters stay as they are.

    The second run gets the random draws and the buffers that the first had, and leaves no trace:
    batch norm counts the batch once.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self.__wrapped__: Callable[..., ModelOutput] = module.forward

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        forward = partial(self.__wrapped__, **{k: _unless_cache(v) for k, v in kwargs.items()})
        given = map(_unless_cache, args)
        if torch.compiler.is_compiling():
            return checkpoint(forward, *given, use_reentrant=False)
        return checkpoint(
            forward, *given, use_reentrant=False, preserve_rng_state=False, context_fn=self._runs
        )

    def _runs(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        buffers = {key: buffer.clone() for key, buffer in self._buffers().items()}
        return nullcontext(), _Reusable(
            partial(self._as_before, rng.get_state(self.device), buffers)
        )

    @contextmanager
    def _as_before(self, random: StateDict, buffers: Buffers) -> Iterator[None]:
        present = self._buffers()
        with rng.fork_rng(device=self.device):
            rng.set_state(random, self.device)
            _assign({key: buffer.clone() for key, buffer in buffers.items()})
            try:
                yield
            finally:
                _assign(present)

    def _buffers(self) -> Buffers:
        return {
            (owner, name): buffer
            for owner in self.module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        }


class _Reusable(AbstractContextManager[None]):
    """A gradient penalty passes backward twice, but a generator's context works only once."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make, self._entered = make, ExitStack()

    def __enter__(self) -> None:
        self._entered.enter_context(self._make())

    def __exit__(self, *_: object) -> None:
        self._entered.close()


def _assign(buffers: Buffers) -> None:
    for (owner, name), buffer in buffers.items():
        setattr(owner, name, buffer)


def _unless_cache(value: Batch) -> Batch:
    """A second run would add its keys and values to transformers' cache again."""
    caches = sys.modules.get("transformers.cache_utils")
    return None if caches and isinstance(value, caches.Cache) else value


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
