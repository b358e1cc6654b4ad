"""`trainer.recompute`: activation checkpointing, which reruns modules in the backward pass."""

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
from runner.experiment.assembly.transforms import ModelContext, ModelTransform

Buffers = dict[tuple[nn.Module, str], Tensor]


class Recompute(ModelTransform[None]):
    """Wraps the outermost modules whose name or class matches a `trainer.recompute` pattern."""

    def apply(self, context: ModelContext, stored: None) -> None:
        if context.data is None:  # Nothing is trained.
            return
        model, prefix = context.model, context.wrapper_prefix
        patterns = context.config.settings.trainer.recompute
        for pattern in patterns:
            if next(_outermost(model, [pattern], prefix), None) is None:
                lists = [n for n, each in model.named_modules() if isinstance(each, nn.ModuleList)]
                known = [f"{name.removeprefix(prefix)}.*" for name in lists]
                known += [name for name, _ in model.named_children()]
                known += [type(module).__name__ for module in list(model.modules())[1:]]
                raise ConfigError(
                    f"trainer.recompute has '{pattern}', which matches no module. "
                    + did_you_mean(pattern, dict.fromkeys(known))
                )
        for module in dict.fromkeys(_outermost(model, patterns, prefix)):
            vars(module)["forward"] = Recomputed(module, context)


class Recomputed:
    """Replaces a module's `forward`, so that the names of its parameters stay as they are.

    The second run gets the random draws and the buffers that the first had, and leaves no trace:
    batch norm counts the batch once.
    """

    def __init__(self, module: nn.Module, context: ModelContext) -> None:
        self.module, self.device, self.cache_types = module, context.device, context.cache_types
        self.__wrapped__: Callable[..., ModelOutput] = module.forward

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        forward = partial(self.__wrapped__, **{k: self._unless_cache(v) for k, v in kwargs.items()})
        given = map(self._unless_cache, args)
        if torch.compiler.is_compiling():
            return checkpoint(forward, *given, use_reentrant=False)
        return checkpoint(
            forward, *given, use_reentrant=False, preserve_rng_state=False, context_fn=self._passes
        )

    def _unless_cache(self, value: Batch) -> Batch:
        """None in place of an attention cache, which a second run would append to again."""
        return None if isinstance(value, self.cache_types) else value

    def _passes(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """The contexts of the first forward pass and of its repetition."""
        buffers = {key: buffer.clone() for key, buffer in self._buffers().items()}
        as_before = partial(self._as_before, rng.get_state(self.device), buffers)
        return nullcontext(), _Reusable(as_before)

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
    """A context that can be entered repeatedly, as a gradient penalty runs backward twice."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make, self._entered = make, ExitStack()

    def __enter__(self) -> None:
        self._entered.enter_context(self._make())

    def __exit__(self, *_: object) -> None:
        self._entered.close()


def _assign(buffers: Buffers) -> None:
    for (owner, name), buffer in buffers.items():
        setattr(owner, name, buffer)


def _outermost(
    module: nn.Module, patterns: list[str], prefix: str, path: str = ""
) -> Iterator[nn.Module]:
    for own, child in module.named_children():
        name = f"{path}{own}"
        names = (name, name.removeprefix(prefix), type(child).__name__)
        if not any(fnmatchcase(each, pattern) for each in names for pattern in patterns):
            yield from _outermost(child, patterns, prefix, f"{name}.")
        elif type(child).forward is nn.Module.forward:  # A list of layers is never called itself.
            yield from _outermost(child, ["*"], prefix, f"{name}.")
        else:
            yield child
