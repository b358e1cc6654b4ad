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
    """Runs `loss_of`, and leaves no trace. Each check returns what is wrong, or None."""

    model: nn.Module
    task: Task
    loss_of: LossOf
    precision: str
    device: torch.device
    ranks: Ranks
    is_tally: Callable[[object], bool] = lambda _: False
    """Tells the modules whose state only adds up rows, and that the caller feeds each row once."""

    def changed_state(self, batch: Batch) -> str | None:
        """Whether a training pass changes the model or the task, other than by filling a cache."""
        for path, layer in self.model.named_modules(prefix="model"):
            if layer.training and "BatchNorm" in type(layer).__name__:
                return f"{path} is a batch norm, which scales each row by the others"
        with self._leaving_no_trace(batch):
            states = []
            for _ in range(2):
                self._forward(map_tensors(batch, Tensor.clone))
                states.append(self._digests(self.is_tally))
        return _first_change("each pass changes", *states)

    def trace_of_failure(self, batch: Batch) -> str | None:
        """Run out of memory again, to see what the failed pass had changed by then."""
        with self._leaving_no_trace(batch):
            states = [{"the batch": ""}, {"the batch": ""}]
            for state in states:
                try:
                    self._forward(map_tensors(batch, Tensor.detach))
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    state |= self._digests(lambda _: False)
                state["the batch"] = Walk().digest(batch)
        return _first_change("the pass that failed had changed", *states)

    def difference(self, batch: Batch, rows: int, most: int, size: int, trains: bool) -> str | None:
        """Compare some rows with their halves. `most` is the largest batch of any process."""
        width = max(2, min(size, _WINDOW_ROWS))
        with self._leaving_no_trace() as weights:
            # Two rows without a backward pass fit where one row with it does.
            weights = weights if trains and size > 1 and not self.ranks.sharded else {}
            measure = partial(self._measure, batch, rows, weights, trains)
            for start in range(0, min(most, _WINDOWS * width), width):
                chosen = [row % rows for row in range(start, start + width)]
                whole = measure(chosen)
                if self.task.carried is not None:
                    return "the task carries state from one batch to the next"
                if name := self._differing(whole, measure(chosen[::2], chosen[1::2])):
                    return f"{name} differs between {width} rows and their halves, {_CAUSES}"
        return None

    def _measure(
        self,
        batch: Batch,
        rows: int,
        weights: dict[str, nn.Parameter],
        trains: bool,
        *passes: list[int],
    ) -> dict[str, Tensor]:
        """Sums over the passes: of the loss, the other values, and a sample of each gradient."""
        parts = [(take_rows(batch, rows, chosen), len(chosen)) for chosen in passes]
        joined = PartsOfStep(self.task, self._forward, parts, Ranks(), self.device)
        found: dict[str, Tensor] = {}
        for part, length in parts:
            rng.seed_all(0, self.device)  # A number that is drawn for a whole batch stays the same.
            with torch.set_grad_enabled(bool(weights)):
                result = as_result(joined(part) if trains else self._forward(part), length)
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

    def _digests(self, is_left_out: Callable[[object], bool]) -> dict[str, str]:
        """Of each attribute of the task and of the model's layers, by its path."""
        holders = {**dict(self.model.named_modules(prefix="model")), "task": self.task}
        (walk := Walk()).close(*holders.values(), *self.model.parameters(), self.task.val_model)
        found: dict[str, str] = {}
        for path, holder in holders.items():
            if not is_left_out(holder):
                walk.fill(node := Node(holder, Kind.MUTABLE, path))
                found |= {node.path_of(k): walk.digest(v) for k, v in node.attributes.items()}
        return found

    @contextmanager
    def _leaving_no_trace(self, batch: Batch = None) -> Iterator[dict[str, nn.Parameter]]:
        """Gives the weights by name. Unlike `untouched`, it copies none, as there is no room."""
        (walk := Walk()).close(follower := self.task.val_model)
        nodes = walk.visit({"model": self.model, "task": self.task}).values()
        weights = {n.path: n.value for n in nodes if isinstance(n.value, nn.Parameter)}
        held: list[object] = [deferred_checks(self.task)]
        held += (n.value for n in nodes if n.kind is Kind.MUTABLE and not n.is_data)
        with Snapshot(
            left_out=[follower, getattr(follower, "__dict__", None), *weights.values()]
        ) as snapshot:
            snapshot.enter_context(rng.fork_rng(device=self.device))
            snapshot.keep(batch, *held, *(getattr(e, "__dict__", None) for e in held))
            for weight in weights.values():
                snapshot.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            if may_have_compiled():
                snapshot.enter_context(torch.compiler.set_stance("force_eager"))
            yield weights


def _first_change(words: str, before: dict[str, str], after: dict[str, str]) -> str | None:
    return next((f"{words} {k}" for k, now in after.items() if before.get(k, now) != now), None)
