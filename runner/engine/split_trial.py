"""Measuring on a few rows whether smaller passes give what a whole batch does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.common.failures import is_out_of_memory
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.tensors.torch_compat import Args, Kwargs, may_have_compiled
from runner.common.tensors.walk import Kind, Node, Walk
from runner.common.types import Batch
from runner.distributed.ranks import Ranks
from runner.engine.whole_batch import PartsOfStep
from runner.graph.operators import operator_name
from runner.graph.snapshot import Snapshot
from runner.tasks import BatchResult, Task, as_result
from runner.tasks.base import LossOf
from runner.tasks.batches import take_rows
from runner.tasks.inspection import deferred_checks

_WINDOWS, _WINDOW_ROWS, _GRADIENT_VALUES = 4, 16, 4096
_TOLERANCES, _IN_16_BITS = (3e-4, 1e-2), (2e-2, 5e-2)
"""For a loss and for a gradient, in which rounding may flip a ReLU."""
_DRAWS = {"rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "bernoulli": 1}
_WITH_DROPOUT = ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru")
_CAUSES = "as for a sum, a mean over some items without their `count`, or a loss across rows"


class _FixedDraws(TorchFunctionMode):
    """Gives every row the same noise, and no dropout. Other draws make the trial fail."""

    def __torch_function__(
        self, func: Callable[..., Tensor], _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = (operator_name(func) or "").removesuffix("_like"), dict(kwargs or {})
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name in (*_WITH_DROPOUT, "rnn"):  # The rate is the only float among the arguments.
            args = [0.0 if type(each) is float else each for each in args]
            kwargs.pop("dropout_p", None)
        result = func(*args, **kwargs)
        if name == "randint":
            result.fill_(sum([each for each in args if type(each) is int][-2:]) // 2)
        elif name in _DRAWS:
            result.detach().fill_(_DRAWS[name])
        return result


@dataclass
class SplitTrial:
    """Runs `loss_of` on some of a batch's rows, and leaves no trace."""

    model: nn.Module
    task: Task
    loss_of: LossOf
    precision: str
    device: torch.device
    ranks: Ranks
    is_tally: Callable[[object], bool] = lambda _: False
    """Tells the modules whose state only adds up rows, and that the caller feeds each row once."""
    trains: bool = True

    def fault(self, batch: Batch, rows: int, most: int, size: int, failed: bool) -> str | None:
        """Why passes of `size` rows would change the result, or else None.

        `most` is the largest batch of any process. `failed`: a pass has run out of memory.
        """
        for path, layer in self.model.named_modules(prefix="model"):
            if layer.training and "BatchNorm" in type(layer).__name__:
                return f"{path} is a batch norm, which scales each row by the others"
        few, many = (take_rows(batch, rows, range(min(n, rows))) for n in (size, 2 * size))
        width = max(2, min(size, _WINDOW_ROWS))
        with self._leaving_no_trace(batch) as weights:
            if self.trains and (name := self._changed(few, has_failed=False)):
                return f"each pass changes {name}"
            if failed and (name := self._changed(many, has_failed=True)):
                return f"the pass that failed had changed {name}"
            # Two rows without a backward pass fit where one row with it does.
            has_gradients = self.trains and size > 1 and not self.ranks.sharded
            measure = partial(self._measure, batch, rows, weights if has_gradients else {})
            for start in range(0, min(most, _WINDOWS * width), width):
                whole = measure(chosen := [row % rows for row in range(start, start + width)])
                if self.task.carried is not None:
                    return "the task carries state from one batch to the next"
                if name := self._differing(whole, measure(chosen[::2], chosen[1::2])):
                    return f"{name} differs between {width} rows and their halves, {_CAUSES}"
        return None

    def _changed(self, batch: Batch, has_failed: bool) -> str | None:
        """What a second pass changes again, as it doesn't a cache.

        With `has_failed`: in the batch, or elsewhere before memory runs out once more.
        """
        layers = dict(self.model.named_modules(prefix="model"))
        holders = {k: v for k, v in layers.items() if has_failed or not self.is_tally(v)}
        (walk := Walk()).close(*layers.values(), *self.model.parameters())
        walk.close(self.task, self.task.val_model)
        before, after = states = dict[str, str](), dict[str, str]()
        for state in states:
            counts = not has_failed
            try:
                self._forward(map_tensors(batch, Tensor.detach if has_failed else Tensor.clone))
            except Exception as error:
                if not (counts := has_failed and is_out_of_memory(error)):
                    raise
            state["the batch"] = walk.digest(batch)
            for path, holder in {**holders, "task": self.task}.items() if counts else ():
                walk.fill(node := Node(holder, Kind.MUTABLE, path))
                state |= {node.path_of(k): walk.digest(v) for k, v in node.attributes.items()}
        return next((name for name, now in after.items() if before.get(name, now) != now), None)

    def _measure(
        self, batch: Batch, rows: int, weights: dict[str, nn.Parameter], *passes: list[int]
    ) -> dict[str, Tensor]:
        """Sums over the passes: of the loss, the other values, and a sample of each gradient."""
        parts = [(take_rows(batch, rows, chosen), len(chosen)) for chosen in passes]
        joined = PartsOfStep(self.task, self._forward, parts, Ranks(), self.device)
        found: dict[str, Tensor] = {}
        for part, length in parts:
            rng.seed_all(0, self.device)  # A number that is drawn for a whole batch stays the same.
            with torch.set_grad_enabled(bool(weights)):
                result = as_result(joined(part) if self.trains else self._forward(part), length)
            values = {f"'{name}'": value for name, value in (result.values or {}).items()}
            for name, value in ({"the loss": result.loss} | values).items() if result.count else ():
                total = torch.as_tensor(value).item() * float(result.count)
                found[name] = found.get(name, torch.zeros((), dtype=torch.float64)) + total
            if weights and result.loss.requires_grad:
                (result.loss * result.count / _WINDOW_ROWS).backward()
        for name, weight in weights.items():
            if weight.grad is not None:
                sample = weight.grad.to_dense().flatten()[:: weight.numel() // _GRADIENT_VALUES | 1]
                found[f"{name}'s gradient"], weight.grad = sample.to("cpu", copy=True), None
        return found

    def _differing(self, whole: dict[str, Tensor], halves: dict[str, Tensor]) -> str | None:
        is_wide = all(each.element_size() > 2 for each in self.model.parameters())
        of_loss, of_gradient = _TOLERANCES if is_wide and self.precision == "fp32" else _IN_16_BITS
        # A gradient that should be 0 is all rounding, so it is measured against the largest.
        floor = 0.01 * max((float(each.norm()) for each in whole.values() if each.dim()), default=0)
        for name in whole | halves:
            one, other = (each.get(name, torch.zeros(())) for each in (whole, halves))
            tolerance, least = (of_gradient, floor) if one.dim() else (of_loss, 0.01)
            if not (one - other).norm() <= tolerance * (one.norm() + least):
                return name
        return None

    def _forward(self, batch: Batch) -> BatchResult | Tensor:
        with autocast(self.precision, self.device), _FixedDraws():
            return self.loss_of(batch)

    @contextmanager
    def _leaving_no_trace(self, batch: Batch) -> Iterator[dict[str, nn.Parameter]]:
        """Gives the weights by name. Unlike `untouched`, it copies none, as there is no room."""
        (walk := Walk()).close(follower := self.task.val_model)
        nodes = walk.visit({"model": self.model, "task": self.task}).values()
        weights = {n.path: n.value for n in nodes if isinstance(n.value, nn.Parameter)}
        held: list[object] = [deferred_checks(self.task)]
        held += (n.value for n in nodes if n.kind is Kind.MUTABLE and not n.is_data)
        held = [each for each in held if each is not follower]
        with Snapshot(left_out=[follower, *weights.values()]) as snapshot:
            snapshot.enter_context(rng.fork_rng(device=self.device))
            snapshot.keep(batch, *held, *(getattr(e, "__dict__", None) for e in held))
            for weight in weights.values():
                snapshot.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            if may_have_compiled():
                snapshot.enter_context(torch.compiler.set_stance("force_eager"))
            yield weights
