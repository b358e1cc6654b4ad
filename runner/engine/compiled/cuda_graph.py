"""Compiled code as a CUDA graph, which launches all its kernels in one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replayed:
    """The first call runs as it is, and warms the kernels up. The second is recorded.

    An input that was the same in both, such as a weight, is used where it lies. The others are
    copied into the graph's own memory, and back if the code changes them.
    """

    def __init__(self, run: Callable[..., Sequence[Tensor]]) -> None:
        self._run = run
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Sequence[Tensor] = ()
        self._outputs: Sequence[Tensor] = ()
        self._addresses: dict[int, int] = {}
        """Of the inputs that stay in place."""

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self._inputs:
            self._inputs = inputs
            return self._run(*inputs)
        if self._graph is None:
            self._record(inputs, {n for n, each in enumerate(inputs) if each is self._inputs[n]})
        elif moved := {n for n, at in self._addresses.items() if inputs[n].data_ptr() != at}:
            self._record(inputs, self._addresses.keys() - moved)
        assert self._graph is not None
        copied = [
            (self._inputs[n], each) for n, each in enumerate(inputs) if n not in self._addresses
        ]
        with torch.no_grad():
            for own, given in copied:
                own.copy_(given)
            self._graph.replay()
            for own, given in copied:
                given.copy_(own)
            return [each.clone() for each in self._outputs]  # The next replay overwrites these.

    def _record(self, inputs: Sequence[Tensor], staying: set[int]) -> None:
        self._addresses = {n: inputs[n].data_ptr() for n in staying}
        self._inputs = [
            each if n in staying else each.detach().clone() for n, each in enumerate(inputs)
        ]
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, which load batches or save weights, may use the device meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = self._run(*self._inputs)
