"""From the graph of a forward pass to compiled code that also descends on its loss."""

from collections.abc import Callable, Sequence
from itertools import islice
from operator import is_

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.optim import Optimizer

from runner.engine.compiled.compiler import compiled_graph, traced
from runner.engine.compiled.cuda_graph import Replayed
from runner.engine.compiled.updates import Update, updates_of


def objective(loss: Tensor) -> Tensor:
    """Marks, in the forward graph, what is to be minimised."""
    return loss


def with_objective_last(forward: GraphModule) -> GraphModule:
    [marker] = [node for node in forward.graph.nodes if node.target is objective]
    *_, output = forward.graph.nodes
    output.args = ((*output.args[0], marker.args[0]),)
    marker.replace_all_uses_with(marker.args[0])
    forward.graph.erase_node(marker)
    forward.recompile()
    return forward


class Descent:
    """Stands for a forward graph. It also gives the weights their gradients, and may update them.

    Args:
        forward: A graph whose last output is the objective.
        inputs: Like those that it will get. They include the weights.
        params: The weights that train.
        optimizer: Whose update is a part of the graph, if any is.
        clip_norm: The largest norm of the gradients in that update.
    """

    def __init__(
        self,
        forward: GraphModule,
        inputs: Sequence[Tensor],
        params: set[Tensor],
        optimizer: Optimizer | None,
        clip_norm: float | None,
    ) -> None:
        self._places = [n for n, each in enumerate(inputs) if each in params and each.requires_grad]
        self._forward, self._clip_norm, self._inputs = forward, clip_norm, len(inputs)
        self._both_passes = traced(self._find_gradients, inputs)
        self._weights = [inputs[place] for place in self._places]
        """Those that get a gradient."""
        used = set(self._weights)
        self._updates: list[Update] = [] if optimizer is None else updates_of(optimizer, used)
        own = [each.inputs() for each in self._updates]
        self._sizes = list(map(len, own))
        examples = [*inputs, *(tensor for part in own for tensor in part)]
        with torch.no_grad():
            graph = traced(self._whole, examples)
            self._run: Callable[..., Sequence[Tensor]] = compiled_graph(graph, examples)
        if all(each.is_cuda for each in examples):
            self._run = Replayed(self._run)

    def _find_gradients(self, *inputs: Tensor) -> list[Tensor]:
        """Returns the gradients, and then the graph's own outputs."""
        with torch.enable_grad():
            *outputs, loss = self._forward(*inputs)
            found = torch.autograd.grad(loss, [inputs[n] for n in self._places], allow_unused=True)
        grads = {n: grad for n, grad in zip(self._places, found, strict=True) if grad is not None}
        self._places = list(grads)
        with torch.no_grad():  # As `backward` leaves them: each by itself, laid out as its weight.
            own = [torch.empty_like(inputs[n]).copy_(grad) for n, grad in grads.items()]
        return [*own, *(each.detach() for each in outputs)]

    def _whole(self, *tensors: Tensor) -> list[Tensor]:
        inputs, state = tensors[: self._inputs], iter(tensors[self._inputs :])
        found, count = self._both_passes(*inputs), len(self._weights)
        grads, outputs = found[:count], found[count:]
        if self._updates and self._clip_norm is not None:
            norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
            grads = [grad * (self._clip_norm / (norm + 1e-6)).clamp(max=1) for grad in grads]
        parts = zip(self._weights, self._places, grads, strict=True)
        by_weight = {weight: (inputs[place], grad) for weight, place, grad in parts}
        factors = [
            update.apply(
                [by_weight[weight][0] for weight in update.params],
                [by_weight[weight][1] for weight in update.params],
                list(islice(state, size)),
            )
            for update, size in zip(self._updates, self._sizes, strict=True)
        ]
        return [*grads, *factors, *outputs]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        given = inputs
        for update in self._updates:
            given = (*given, *update.inputs())
        found = self._run(*given)
        for weight, grad in zip(self._weights, found, strict=False):
            weight.grad = grad
        return found[len(self._weights) + len(self._updates) :]

    def is_for(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these have the weights that it was made for."""
        return all(map(is_, map(inputs.__getitem__, self._places), self._weights))
