"""Measuring on a few rows whether smaller passes give what a whole batch does."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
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
from runner.errors import ConfigError
from runner.graph.operators import operator_name
from runner.graph.snapshot import Snapshot
from runner.tasks import BatchResult, SplitEvents, Task, as_result
from runner.tasks.base import LossOf
from runner.tasks.batches import take_rows
from runner.tasks.inspection import deferred_checks, has_own_batch_code

if TYPE_CHECKING:
    from torchmetrics import Metric

    from runner.engine.evaluation import Scores

_MOST_ROWS, _PASS_ROWS, _GRADIENT_VALUES = 64, 16, 4096
_TOLERANCES, _IN_16_BITS = (3e-4, 1e-2), (2e-2, 5e-2)
"""For a value and for a gradient, in which rounding may flip a ReLU."""
_IN_TF32 = 3e-3
_REGROUPED_LOSS, _REGROUPED_GRADIENT = 3e-6, 1e-3
"""Passes of one shape round each row alike, in 16 bits too, so a small term across rows shows."""
_DRAWS = {"rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "bernoulli": 1}
_WITH_DROPOUT = ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru")
_NARROW = (torch.bfloat16, torch.float16)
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
        elif isinstance(result, Tensor) and not result.dim() and result.dtype in _NARROW:
            # A mean that is rounded to 16 bits would hide what the trial looks for.
            wide = map_tensors((args, kwargs), lambda e: e.float() if e.dtype in _NARROW else e)
            return func(*wide[0], **wide[1])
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
    scores: "Scores"
    trains: bool = True
    counts_once: bool = False
    """Whether the caller gives a torchmetrics object no row twice, though it repeats a pass."""

    def fault(self, batch: Batch, rows: int, most: int, size: int, failed: bool) -> str | None:
        """Why passes of `size` rows would change the result, or else None.

        `most` is the largest batch of any process. `failed`: a pass has run out of memory.
        """
        for path, layer in self.model.named_modules(prefix="model"):
            has_statistics = not layer.training and getattr(layer, "running_mean", 0) is not None
            if "BatchNorm" in type(layer).__name__ and not has_statistics:
                return f"{path} is a batch norm, which scales each row by the others"
            # Hugging Face's routing loss may be too small for the trial to measure.
            is_weighted = self.trains and getattr(layer, "router_aux_loss_coef", False)
            config = getattr(layer, "config", None)
            if is_weighted and getattr(config, "output_router_logits", False):
                return f"{path} balances its experts by a loss across rows"
        few, many = (take_rows(batch, rows, range(min(n, rows))) for n in (size, 2 * size))
        tallies, metrics = self._changed(few, has_failed=False), self._metrics()
        for path in tallies if self.trains else ():
            if not (self.counts_once and path in metrics):
                return f"each pass changes {path}"
        if failed and (names := self._changed(many, has_failed=True)):
            return f"the pass that failed had changed {names[0]}"
        # Two rows without a backward pass fit where one row with it does.
        has_gradients = self.trains and size > 1 and not self.ranks.sharded
        measure = partial(self._measure, batch, rows, [*tallies, *metrics], has_gradients)
        half = max(1, min(size, _PASS_ROWS) // 2)
        starts = range(0, min(most, _MOST_ROWS, 16 * half), 4 * half)
        windows = [[row % rows for row in range(start, start + 4 * half)] for start in starts]
        # Copies of one row stray furthest from a batch's statistics.
        for chosen in (*windows, [0, 0, rows - 1, rows - 1] * half):
            a, b, c, d = (chosen[quarter::4] for quarter in range(4))
            try:
                whole = measure(a + b, c + d)
            except Exception as error:
                if size > 1 or not is_out_of_memory(error):
                    raise
                # A built-in task with torch's loss scores each held-out row by itself.
                losses = self.task.loss, self.task.val_loss or self.task.loss
                is_torchs = all(type(each).__module__.startswith("torch.") for each in losses)
                is_known = is_torchs and not (self.trains or has_own_batch_code(self.task))
                return None if is_known else "no two rows fit in memory, to be compared"
            if name := self._differing(whole, measure(a, b, c, d), is_regrouped=False):
                return f"{name} differs between {2 * half} rows and their halves, {_CAUSES}"
            if name := self._differing(whole, measure(a + d, c + b), is_regrouped=True):
                return f"{name} depends on which rows share a pass, as a loss across rows does"
        return None

    def _metrics(self) -> dict[str, "Metric"]:
        nodes = Walk().visit({"model": self.model, "task": self.task}).values()
        found = (node for node in nodes if hasattr(type(node.value), "metric_state"))
        return {node.path: cast("Metric", node.value) for node in found}

    def _held(self) -> tuple[dict[str, object], Walk]:
        """What the layers, the task and their metrics hold, by path, and a walk for those."""
        metrics, walk = self._metrics(), Walk()
        walk.close(*self.model.modules(), *self.model.parameters(), *metrics.values())
        walk.close(self.task, self.task.val_model)
        held: dict[str, object] = {}
        for path, holder in (*self.model.named_modules(prefix="model"), ("task", self.task)):
            if not hasattr(type(holder), "metric_state"):
                walk.fill(node := Node(holder, Kind.MUTABLE, path))
                held |= {node.path_of(name): value for name, value in node.attributes.items()}
        return held | {path: each.metric_state for path, each in metrics.items()}, walk

    def _changed(self, batch: Batch, has_failed: bool) -> list[str]:
        """What a second pass changes again, as it doesn't a cache.

        With `has_failed`: in the batch, or elsewhere before memory runs out once more.
        """
        before, after = states = dict[str, str](), dict[str, str]()
        with self._leaving_no_trace(batch):
            for state in states:
                counts = not has_failed
                try:
                    self._forward(map_tensors(batch, Tensor.detach if has_failed else Tensor.clone))
                except Exception as error:
                    if not (counts := has_failed and is_out_of_memory(error)):
                        raise
                if self.task.carried is not None:
                    raise ConfigError("the task carries state from one batch to the next")
                held, walk = self._held()
                held = {"the batch": batch} | (held if counts else {})
                state |= {name: walk.digest(value) for name, value in held.items()}
        return [name for name, now in after.items() if before.get(name, now) != now]

    def _measure(
        self, batch: Batch, rows: int, tallies: list[str], has_gradients: bool, *passes: list[int]
    ) -> dict[str, Tensor]:
        """Sums over the passes: of the loss, all else that they add up, and samples of gradients.

        `tallies` names the attributes in which the passes collect values.
        """
        parts = [(take_rows(batch, rows, chosen), len(chosen)) for chosen in passes]
        joined = PartsOfStep(self.task, self._forward, parts, Ranks(), self.device)
        found: dict[str, Tensor] = {}
        # runner's own evaluators don't depend on the batches.
        scores, every = copy.copy(self.scores), self.scores.evaluators.items()
        own = {key: each for key, each in every if not type(each).__module__.startswith("runner.")}
        scores.evaluators = copy.deepcopy(own)
        scores.reset()
        with self._leaving_no_trace(batch) as weights:
            for metric in self._metrics().values():
                metric.reset()
            for part, length in parts:
                rng.seed_all(0, self.device)  # A number that is drawn for a batch stays the same.
                if isinstance(self.task, SplitEvents):
                    self.task.pass_rows = length, length * len(parts)
                with torch.set_grad_enabled(has_gradients):
                    result = as_result(joined(part) if self.trains else self._forward(part), length)
                values = {f"'{name}'": value for name, value in (result.values or {}).items()}
                values = {"the loss": result.loss, **values} if result.count else {}
                for name, value in values.items():
                    total = torch.as_tensor(value).item() * float(result.count)
                    found[name] = found.get(name, torch.zeros((), dtype=torch.float64)) + total
                if has_gradients and result.loss.requires_grad:
                    (result.loss * result.count / _PASS_ROWS).backward()
                if result.output is not None:
                    with torch.no_grad():
                        scores.update(self.task, result)
                del result  # The next pass needs its memory.
            held, walk = self._held()
            kept = {name: held.get(name) for name in tallies}
            kept |= {f"evaluators.{key}": state for key, state in scores.state_dict().items()}
            kept |= getattr(self.task, "trial_totals", dict)()
            for name, holder in kept.items():
                found[name], found[f"the length of {name}"] = _sum_and_count(holder, walk)
            for name, weight in weights.items():
                if (gradient := weight.grad) is not None:
                    sample = gradient.to_dense().flatten()[
                        :: weight.numel() // _GRADIENT_VALUES | 1
                    ]
                    found[f"{name}'s gradient"] = sample.to("cpu", torch.float32, copy=True)
        return found

    def _differing(
        self, whole: dict[str, Tensor], cut: dict[str, Tensor], is_regrouped: bool
    ) -> str | None:
        is_wide = self.precision == "fp32" and all(e.itemsize > 2 for e in self.model.parameters())
        of_value, of_gradient = _TOLERANCES if is_wide else _IN_16_BITS
        of_value = max(of_value, _IN_TF32) if self.device.type == "cuda" else of_value
        of_gradient = _REGROUPED_GRADIENT if is_wide and is_regrouped else of_gradient
        # A gradient that should be 0 is all rounding, so it is measured against the largest.
        floor = 0.01 * max((float(each.norm()) for each in whole.values() if each.dim()), default=0)
        for name in whole | cut:
            one, other = (each.get(name, torch.zeros(())) for each in (whole, cut))
            tolerance, least = (of_gradient, floor) if one.dim() else (of_value, 0.01)
            if is_regrouped and name == "the loss":
                tolerance, least = _REGROUPED_LOSS, 1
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


def _sum_and_count(holder: object, walk: Walk) -> Tensor:
    """Of all the numbers that an object holds. Neither depends on their order or their grouping."""
    total = torch.zeros(2, dtype=torch.float64)
    for node in walk.visit({"": [holder]}).values():
        for part in (*node.attributes.values(), *node.items):
            is_numpy = isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "biuf"
            if is_numpy or isinstance(part, Tensor | int | float):
                values = torch.as_tensor(np.array(part) if is_numpy else part).detach().cpu()
                total[0] += values.double().nan_to_num(0, 0, 0).sum()
                total[1] += values.numel()
    return total
