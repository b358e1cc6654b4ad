"""Taking over a module's calls for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from runner.common.types import Batch, ModelOutput

Forward = Callable[..., ModelOutput]
Call = tuple[tuple[Batch, ...], dict[str, Batch]]


class Reached(BaseException):
    """Ends a forward pass early. The model's own `except Exception` must not catch it."""


class _Replacement:
    """Stands in for a module's `forward`. A copy or a pickle of the module gets the original."""

    def __init__(self, forward: Forward, handler: Forward) -> None:
        self.__wrapped__, self.handler = forward, handler

    def __call__(self, *args: Batch, **kwargs: Batch) -> ModelOutput:
        return self.handler(self.__wrapped__, (args, kwargs))

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self.__wrapped__,)


@contextmanager
def intercepting(module: nn.Module, handler: Forward) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = replacement = _Replacement(module.forward, handler)
    try:
        yield
    finally:
        if vars(module).get("forward") is replacement:
            del vars(module)["forward"]
            vars(module).update({"forward": own} if own else {})
