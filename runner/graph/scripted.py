"""See the operators inside TorchScript, whose calls don't pass through Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Report = Callable[[Any, Any, dict[str, Any], Any], None]


class _Kernels(TorchDispatchMode):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it imports it, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        self._report(func, args, kwargs or {}, output)
        return output


@contextmanager
def watch_scripts(report: Report) -> Iterator[None]:
    """Call `report(function, args, kwargs, output)` for each operator that a script runs."""

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            # Below autograd, `linear` arrives whole rather than as `t` and `addmm`.
            whole = torch._C._AutoDispatchBelowAutograd
            if torch.is_grad_enabled():
                whole = torch.enable_grad  # type: ignore[assignment]
            with torch._C.DisableTorchFunction(), whole(), _Kernels(report):
                return call(*args, **kwargs)

        return run

    kinds: tuple[Any, ...] = (torch.jit.ScriptFunction, torch.ScriptMethod)
    originals = {kind: vars(kind)["__call__"] for kind in kinds}
    try:
        for kind in kinds:
            kind.__call__ = watched(kind.__call__)
        yield
    finally:
        for kind, original in originals.items():
            kind.__call__ = original
