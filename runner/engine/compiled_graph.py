"""For `trainer.compile=step`: from a forward pass's graph to compiled code that also trains."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import is_, is_not
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.optim import Optimizer

from runner.common.tensors.torch_compat import fused_kernels
from runner.common.types import StateDict
from runner.common.words import error_line
from runner.errors import warn
from runner.optim import fused

Tensors = Sequence[Tensor]
Compiled = Callable[..., Tensors]
_NODES_FOR_CPP = 1000
"""A small graph's kernels are called from C++, as Python would take longer than they do."""
_NO_GRAPH = "The compiled step runs without a CUDA graph"
_SWITCHES = ("amsgrad", "maximize", "nesterov", "momentum", "decoupled_weight_decay")


class TrainingGraph:
    """Replaces a forward graph. It also gives the weights their gradients, and may update them.

    Args:
        forward: A graph whose last output is the objective.
        inputs: Example inputs of that graph, which include the weights.
        params: The weights that train.
        optimizer: The optimizer whose update is a part of the graph, if any.
        clip_norm: The largest norm of the gradients in that update.
    """

    def __init__(
        self,
        forward: GraphModule,
        inputs: Tensors,
        params: set[Tensor],
        optimizer: Optimizer | None,
        clip_norm: float | None,
    ) -> None:
        self._places = [n for n, each in enumerate(inputs) if each in params and each.requires_grad]
        self._forward, self._clip_norm, self._inputs = forward, clip_norm, len(inputs)
        self._both_passes = traced(self._find_gradients, inputs)
        self._weights = [inputs[place] for place in self._places]
        """The weights that get a gradient."""
        self._updates: list[Update] = []
        if optimizer is not None:
            used = set(self._weights)
            for number, group in enumerate(optimizer.param_groups):
                if weights := [param for param in group["params"] if param in used]:
                    self._updates.append(_UPDATES[type(optimizer)](optimizer, number, weights))
        own = [each.inputs() for each in self._updates]
        self._sizes = list(map(len, own))
        examples = [*inputs, *(tensor for part in own for tensor in part)]
        with torch.no_grad():
            graph = traced(self._whole_step, examples)
            uses_host = _uses_host(graph)  # Compiling may change the graph.
            self._run: Compiled = compiled_graph(graph, examples)
        if hasattr(torch.get_device_module(device := self._weights[0].device), "CUDAGraph"):
            if uses_host:  # A replay would skip that work, and so repeat its random draws.
                warn(f"{_NO_GRAPH}, as it uses a tensor on the CPU. Make each with `device=`.")
            else:
                self._run = CudaGraph(self._run, device)

    def _find_gradients(self, *inputs: Tensor) -> list[Tensor]:
        """Returns the gradients, and then the graph's own outputs."""
        with torch.enable_grad():
            *outputs, loss = self._forward(*inputs)
            found = torch.autograd.grad(loss, [inputs[n] for n in self._places], allow_unused=True)
        grads = {n: grad for n, grad in zip(self._places, found, strict=True) if grad is not None}
        self._places = list(grads)
        with torch.no_grad():  # Like `backward`, give each its own memory, laid out as its weight.
            own = [torch.empty_like(inputs[n]).copy_(grad) for n, grad in grads.items()]
        return [*own, *(each.detach() for each in outputs)]

    def _whole_step(self, *tensors: Tensor) -> list[Tensor]:
        inputs, state = tensors[: self._inputs], iter(tensors[self._inputs :])
        found, count = self._both_passes(*inputs), len(self._weights)
        grads, outputs = found[:count], found[count:]
        if self._updates and self._clip_norm is not None:
            norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
            grads = [grad * (self._clip_norm / (norm + 1e-6)).clamp(max=1) for grad in grads]
        parts = zip(self._weights, self._places, grads, strict=True)
        by_weight = {weight: (inputs[place], grad) for weight, place, grad in parts}
        factors = []
        for update, size in zip(self._updates, self._sizes, strict=True):
            weights, own = zip(*(by_weight[weight] for weight in update.params), strict=True)
            factors.append(update.apply(weights, own, list(islice(state, size))))
        return [*grads, *factors, *outputs]

    def __call__(self, *inputs: Tensor) -> Tensors:
        given = inputs
        for update in self._updates:
            given = (*given, *update.inputs())
        found = self._run(*given)
        for weight, grad in zip(self._weights, found, strict=False):
            weight.grad = grad
        return found[len(self._weights) + len(self._updates) :]

    def is_for(self, inputs: Tensors) -> bool:
        """Whether these inputs have the weights that the graph was made for."""
        return all(map(is_, map(inputs.__getitem__, self._places), self._weights))


def traced(function: Callable[..., object], inputs: Tensors) -> GraphModule:
    """The operators that `function` runs, backward passes included. The inputs don't change."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given), tracing_mode="fake")(*inputs)


def compiled_graph(graph: GraphModule, inputs: Tensors) -> Compiled:
    from torch._inductor import compile

    # With torch's own random kernels, dropout draws what it does eagerly.
    options = {"fallback_random": True, "compile_threads": 1}
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        # Skip Inductor's test builds for AVX, which take seconds. Any usable compiler has AVX.
        options["cpp.vec_isa_ok"] = True
    if all(each.is_cpu for each in inputs) and len(graph.graph.nodes) <= _NODES_FOR_CPP:
        with suppress(Exception):  # The C++ wrapper knows fewer operators than the Python one.
            # Precompiling the headers takes longer than it saves, as there is only one file.
            in_cpp = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False}
            return cast(Compiled, compile(copy.deepcopy(graph), list(inputs), options | in_cpp))
    return cast(Compiled, compile(graph, list(inputs), options))


def _uses_host(graph: GraphModule) -> bool:
    values = (node.meta.get("val") for node in graph.graph.nodes if node.users)
    return any(isinstance(value, Tensor) and value.is_cpu for value in values)


class CudaGraph:
    """Compiled code as a CUDA graph, which launches all its kernels in one call.

    The first call warms the kernels up, the second is checked for waits, and the third is recorded.
    An input that stayed the same, such as a weight, is used in place. The others are copied into
    the graph's own memory, and back again. Without a graph, the compiled code is called as it is.
    """

    def __init__(self, run: Compiled, device: torch.device) -> None:
        self._run, self._cuda, self._has_failed = run, torch.get_device_module(device), False
        self._is_checked = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Tensors = ()
        self._outputs: Tensors = ()
        self._addresses: dict[int, int] = {}
        """The address of each input that is used in place."""

    def __call__(self, *inputs: Tensor) -> Tensors:
        if self._has_failed or not self._inputs:
            self._inputs = inputs
            return self._run(*inputs)
        if not self._is_checked:
            return self._run_checked(inputs)
        if self._graph is None:
            self._record(inputs, {n for n, each in enumerate(inputs) if each is self._inputs[n]})
        elif moved := {n for n, at in self._addresses.items() if inputs[n].data_ptr() != at}:
            self._record(inputs, self._addresses.keys() - moved)
        if self._graph is None:
            return self._run(*inputs)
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

    def _run_checked(self, inputs: Tensors) -> Tensors:
        """A wait would break a capture, after which older versions of torch can't draw numbers."""
        mode = self._cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as said:
            self._cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._run(*inputs)
            finally:
                self._cuda.set_sync_debug_mode(mode)
        self._is_checked = True
        self._has_failed = any("synchronizing CUDA" in str(each.message) for each in said)
        if self._has_failed:
            warn(f"{_NO_GRAPH}, as it waits for the device.")
        return outputs

    def _record(self, inputs: Tensors, staying: set[int]) -> None:
        self._addresses = {n: inputs[n].data_ptr() for n in staying}
        self._inputs = [
            each if n in staying else each.detach().clone() for n, each in enumerate(inputs)
        ]
        self._graph, self._outputs, cuda = None, (), self._cuda
        graph, stream = cuda.CUDAGraph(), cuda.current_stream()
        try:
            # Other threads, which load batches or save weights, may use the device meanwhile.
            with cuda.graph(graph, capture_error_mode="thread_local"):
                outputs = self._run(*self._inputs)
            self._graph, self._outputs = graph, outputs
        except RuntimeError as error:  # No kernel has run, so the step can start again.
            cuda.set_stream(stream)  # torch stays on the stream of a capture that failed.
            self._has_failed = True
            warn(f"{_NO_GRAPH}: recording one failed ({error_line(error.__context__ or error)}).")


def structure_of(optimizer: Optimizer) -> list[list[int]] | None:
    """The group sizes and switches that a compiled update assumes. None if it can't be compiled."""
    kernels, groups = fused_kernels(), optimizer.param_groups
    if type(optimizer) not in _UPDATES or not kernels or kernels.has_step_hooks(optimizer):
        return None
    structure = []
    for group in groups:
        if not group["fused"] or group.get("dampening"):
            return None
        structure.append([len(group["params"]), *map(bool, map(group.get, _SWITCHES))])
    return structure


class Update(ABC):
    """The update of one parameter group as tensor arithmetic, with its settings as inputs."""

    def __init__(self, optimizer: Optimizer, group: int, params: list[Tensor]) -> None:
        self.optimizer, self.params, self._number = optimizer, params, group
        self._values: tuple[float, ...] = ()
        self._settings = params[0].new_zeros(len(self._setting_values()), dtype=torch.float64)
        self._on_host = self._settings.numpy() if self._settings.is_cpu else None
        self._inputs: list[Tensor] = []
        self._held: list[object] = []

    @property
    def group(self) -> StateDict:
        return self.optimizer.param_groups[self._number]

    def inputs(self) -> list[Tensor]:
        """The update's graph inputs: the group's current settings, then its state tensors."""
        if (values := self._setting_values()) != self._values:
            self._values = values = tuple(map(float, values))
            if self._on_host is None:
                self._settings.copy_(torch.tensor(values, dtype=torch.float64), non_blocking=True)
            else:
                self._on_host[:] = values
        held = self._all_state()  # Quicker than looking each weight's state up.
        if not self._inputs or len(held) != len(self._held) or any(map(is_not, held, self._held)):
            self._inputs = [self._settings, *self._state()]
            self._held = self._all_state()
        return self._inputs

    def _all_state(self) -> list[object]:
        state = self.optimizer.state
        return [*state, *chain.from_iterable(map(dict.values, state.values()))]

    @abstractmethod
    def _setting_values(self) -> tuple[float, ...]: ...

    @abstractmethod
    def _state(self) -> list[Tensor]:
        """The optimizer's own state tensors, which are created if they are missing."""

    @abstractmethod
    def apply(self, params: Tensors, grads: Tensors, inputs: Tensors) -> Tensor:
        """Update `params`. Returns the scalar factors, which as graph outputs are computed once."""


class AdamUpdate(Update):
    optimizer: fused.Adam

    def _setting_values(self) -> tuple[float, ...]:
        group = self.group
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        return lr, beta1, beta2, 1 - beta1, 1 - beta2, 1 - lr * decay, decay, group["eps"]

    def _state(self) -> list[Tensor]:
        names = self.optimizer.moments[: 2 + self.group["amsgrad"]]
        states = self.optimizer.ensure_states(self.params, names)
        counts, _ = self.optimizer.step_counts(self.params[0], states)
        return [counts, *(state[name] for state in states for name in names)]

    def apply(self, params: Tensors, grads: Tensors, inputs: Tensors) -> Tensor:
        settings, counts, *moments = inputs
        lr, beta1, beta2 = settings[:3].unbind()
        steps, each = counts.add_(1).double(), len(moments) // len(params)
        factors = torch.stack([lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()])
        sizes, corrections = factors.to(params[0].dtype)
        beta2, new1, new2, kept, decay, eps = settings[2:].to(params[0].dtype).unbind()
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            mean, square, *most = moments[number * each : (number + 1) * each]
            grad = -grad if self.group["maximize"] else grad
            is_decoupled = self.group["decoupled_weight_decay"]
            grad = grad if is_decoupled else grad + decay * param
            mean.add_(new1 * (grad - mean))
            square.mul_(beta2).add_(new2 * grad * grad)
            size = most[0].copy_(torch.maximum(most[0], square)) if most else square
            change = sizes[number] * mean / (size.sqrt() * corrections[number] + eps)
            param.copy_((param * kept if is_decoupled else param) - change)
        return factors


class SGDUpdate(Update):
    def _setting_values(self) -> tuple[float, ...]:
        group = self.group
        return group["lr"], group["weight_decay"], group["momentum"]

    def _state(self) -> list[Tensor]:
        if not self.group["momentum"]:
            return []
        states = [self.optimizer.state[param] for param in self.params]
        for param, state in zip(self.params, states, strict=True):
            if state.get("momentum_buffer") is None:  # One step on zeros gives the gradient.
                state["momentum_buffer"] = torch.zeros_like(param)
        return [state["momentum_buffer"] for state in states]

    def apply(self, params: Tensors, grads: Tensors, inputs: Tensors) -> Tensor:
        factors, buffers = inputs[0].to(params[0].dtype, copy=True), inputs[1:]
        lr, decay, momentum = factors.unbind()
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            grad = (-grad if self.group["maximize"] else grad) + decay * param
            if buffers:
                velocity = buffers[number].mul_(momentum).add_(grad)
                grad = grad + momentum * velocity if self.group["nesterov"] else velocity
            param.sub_(lr * grad)
        return factors


_UPDATES: dict[type, type[Update]] = {
    fused.Adam: AdamUpdate,
    fused.AdamW: AdamUpdate,
    fused.SGD: SGDUpdate,
}
