"""See the operators inside TorchScript, whose calls don't pass through Python."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from runner.common.tensors.torch_compat import Report, operator_watcher


def torchscript() -> None:
    """The operator, of unknown cost, that stands for a script whose operators can't be seen."""


@contextmanager
def watch_scripts(report: Report) -> Iterator[None]:
    """Call `report(function, args, kwargs, output)` for each operator that a script runs."""
    watcher = operator_watcher()

    def watched(call: Callable[..., object]) -> Callable[..., object]:
        def run(*args: object, **kwargs: object) -> object:
            if watcher:
                with watcher(report):
                    return call(*args, **kwargs)
            report(torchscript, args, kwargs, output := call(*args, **kwargs))
            return output

        return run

    with ExitStack() as stack:
        for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
            stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = watched(kind.__call__)  # type: ignore[method-assign,assignment]
        yield
