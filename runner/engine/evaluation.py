"""Scoring held-out data, with the task's loss and a set of evaluators."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import SupportsFloat

import torch
from torch import Tensor, nn

from runner.common.artefacts import Artefact
from runner.common.status import Direction
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.types import Batch, StateDict
from runner.distributed.ranks import Ranks
from runner.engine.meter import Series, add_up, checked_name, mean, pooled
from runner.engine.passes import Passes
from runner.engine.split_trial import SplitTrial
from runner.engine.whole_batch import joining_processes
from runner.errors import ConfigError, DataError
from runner.evaluators import Evaluator
from runner.evaluators.base import BatchError
from runner.loading import Loader
from runner.loading.base import MicroBatch
from runner.tasks import BatchResult, SplitEvents, Task, as_result
from runner.tasks.base import Compared
from runner.tasks.inspection import deferred_checks, has_own_batch_code
from runner.tasks.losses import USUALLY_IGNORED


@dataclass
class Evaluation:
    """Values and artefacts under their full names, such as `val/loss` or `val/noisy/loss`."""

    metrics: dict[str, float] = field(default_factory=dict)
    artefacts: dict[str, Artefact] = field(default_factory=dict)


@contextmanager
def evaluating(model: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Put the model into evaluation mode, and afterwards each module back into its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        model.train(modes[0][1])  # A module's own `train` may do more, such as unmerge an adapter.
        for module, training in modes:
            module.training = training


def evaluate(
    model: nn.Module,
    task: Task,
    loaders: Mapping[str, Loader],
    scores: Scores,
    precision: str,
    batches: int | None = None,
    passes: Passes | None = None,
) -> Evaluation:
    """Score one split's sets, or only the first `batches` of each.

    `loaders` has `val`, say, or else `val/clean` and `val/noisy`, of which the first counts as
    plain `val` too.
    """
    found, passes = Evaluation(), passes or Passes("auto", "evaluation")
    events = task if isinstance(task, SplitEvents) else SplitEvents()
    events.start_split(list(loaders))
    for number, (prefix, loader) in enumerate(loaders.items()):
        if before_scoring := getattr(task, "before_scoring", None):
            before_scoring(model, loader, precision, batches)
        while True:
            size = passes.rows
            task.start_evaluation(prefix)
            try:
                values = _score(model, task, loader, scores, precision, batches, passes)
                break
            except Exception:  # If an evaluator has run out of memory, start the set again.
                is_stuck = loader.options.ranks.size > 1 or has_own_batch_code(task)
                if is_stuck or passes.rows == size or not passes.is_spoilt:
                    raise
            passes.announce()
        split = prefix.partition("/")[0]
        for each in (split, prefix) if number == 0 else (prefix,):
            found.metrics |= {f"{each}/{name}": value for name, value in values.items()}
        shown = split if number == 0 else prefix
        artefacts = scores.artefacts() | events.take_artefacts()
        found.artefacts |= {f"{shown}/{name}": each for name, each in artefacts.items()}
    found.metrics = _as_numbers(events.finish_split(found.metrics))
    return found


class Scores:
    """A set of evaluators, fed by a task and merged over processes."""

    def __init__(
        self,
        evaluators: Iterable[Evaluator] | Mapping[str, Evaluator],
        ignored: int = USUALLY_IGNORED,
        classes: Sequence[str] | None = None,
    ) -> None:
        """`ignored` is the label that the task leaves out, and `classes` names the others."""
        if not isinstance(evaluators, Mapping):
            listed = list(evaluators)
            types = [getattr(evaluator, "type", None) for evaluator in listed]
            evaluators = {
                str(kind) if types.count(kind) == 1 else f"{kind}_{number}": evaluator
                for number, (kind, evaluator) in enumerate(zip(types, listed, strict=True))
            }
        self.evaluators = dict(evaluators)
        self.val_directions: dict[str, Direction | None] = {"val/loss": "min"}
        """Whether `min` or `max` is better for each metric, by names such as `val/loss`."""
        owners = {"loss": "the task"}
        for key, evaluator in self.evaluators.items():
            if not isinstance(evaluator, Evaluator):
                raise ConfigError(
                    f"evaluators.{key} must be a runner.evaluators.Evaluator, not "
                    f"{type(evaluator).__name__}. Wrap a torchmetrics Metric in TorchMetric."
                )
            if ignored != USUALLY_IGNORED:
                evaluator.ignore_label(ignored)
            evaluator.name_classes(classes)
            for name, direction in evaluator.names.items():
                if name in owners:
                    raise ConfigError(
                        f"Both {owners[name]} and evaluators.{key} give a value named '{name}'. "
                        f"Set a prefix on one: evaluators.{key}.prefix={key}"
                    )
                owners[name] = f"evaluators.{key}"
                self.val_directions[f"val/{name}"] = direction
        if any(each.reported_class() == 0 for each in self.evaluators.values()):
            for each in self.evaluators.values():  # One threshold must mean one decision.
                each.set_positive_class(0)

    def reset(self) -> None:
        for evaluator in self.evaluators.values():
            evaluator.reset()

    def update(self, task: Task, result: BatchResult) -> None:
        if self.evaluators and result.output is None:
            raise ConfigError(
                f"{type(task).__name__} gave no output for the evaluators. Return "
                "runner.BatchResult(loss, output=..., target=...), or use evaluators=[]."
            )
        for part in result.parts() if self.evaluators else ():
            self._update(task, part)

    def _update(self, task: Task, result: BatchResult) -> None:
        by_need: dict[str, Compared | None] = {}
        for key, evaluator in self.evaluators.items():
            if evaluator.needs not in by_need:
                by_need[evaluator.needs] = result.for_evaluators(task, evaluator.needs)
            if (compared := by_need[evaluator.needs]) is None:
                continue
            extras = result.extras or {}
            keywords = {name: extras[name] for name in evaluator.keywords if name in extras}
            try:
                evaluator.update(*compared, **keywords)
            except DataError as error:
                reason = error.reason if isinstance(error, BatchError) else error
                raise DataError(
                    f"evaluators.{key}: {reason}\n"
                    "Check that `task` and `evaluators` suit the data and the model's output."
                ) from None

    def load_merged(self, parts: list[StateDict]) -> None:
        first, *others = parts
        self.load_state_dict(first)
        for key, evaluator in self.evaluators.items():
            if key in first:
                for states in others:
                    other = copy.deepcopy(evaluator)
                    other.load_state_dict(states[key])
                    evaluator.merge(other)

    def compute(self, ranks: Ranks) -> dict[str, float]:
        """The values over all rows. Every process is left with the same merged evaluators."""
        if ranks.size > 1 and self.evaluators:
            self.load_merged(ranks.gather(self.state_dict()))
        computed = (evaluator.compute() for evaluator in self.evaluators.values())
        return {name: float(value) for values in computed for name, value in values.items()}

    def artefacts(self) -> dict[str, Artefact]:
        found = (evaluator.artefacts() for evaluator in self.evaluators.values())
        return {name: artefact for artefacts in found for name, artefact in artefacts.items()}

    def state_dict(self) -> StateDict:
        return {key: evaluator.state_dict() for key, evaluator in self.evaluators.items()}

    def load_state_dict(self, state: StateDict) -> None:
        for key in self.evaluators.keys() & state.keys():
            self.evaluators[key].load_state_dict(state[key])


def _score(
    model: nn.Module,
    task: Task,
    loader: Loader,
    scores: Scores,
    precision: str,
    limit: int | None,
    passes: Passes,
) -> dict[str, float]:
    """The loss, the task's other values and the evaluators' values."""
    options = loader.options
    series: dict[str, Series] = defaultdict(Series, loss=Series())
    scores.reset()

    def forward(batch: Batch, rows: int = 0, is_trial: bool = True) -> BatchResult | Tensor:
        if isinstance(task, SplitEvents):
            task.held_out_rows = rows
        method = getattr(task, "trial_batch", None) if is_trial else None
        gradients = torch.set_grad_enabled(batch is None or task.evaluate_with_gradients)
        with gradients, autocast(precision, options.compute_device):
            return (method or task.evaluate_batch)(model, batch)

    def score(parts: list[MicroBatch]) -> None:
        for batch, rows in parts[passes.done :]:
            if isinstance(task, SplitEvents):
                task.pass_rows = rows, sum(each for _, each in parts)
            result = as_result(forward(batch, rows, is_trial=False), rows)
            task.carried = map_tensors(task.carried, Tensor.detach)
            if rows:
                passes.is_spoilt = True
                series["loss"].add(result.loss.detach(), result.count)
                for name, value in map_tensors(result.values or {}, Tensor.detach).items():
                    series[checked_name(name)].add(value, result.count)
                scores.update(task, result)
            del result  # The next pass needs its memory.
            passes.is_spoilt, passes.done = False, passes.done + 1

    how = precision, options.compute_device, options.ranks, scores
    trial = SplitTrial(model, task, forward, *how, trains=False)
    # Fixed draws give the same weights the same score, and leave training's random numbers alone.
    stream = rng.fork_rng(rng.derive_seed(options.seed, "evaluate"), options.compute_device)
    with stream, evaluating(model), ExitStack() as afterwards:
        afterwards.callback(setattr, task, "carried", task.carried)
        afterwards.enter_context(joining_processes(task, options.ranks, options.compute_device))
        task.carried = None
        for index, batch in enumerate(islice(loader.micro_batches(0), limit)):
            if isinstance(task, SplitEvents):
                task.held_out_index = index
            passes.run(score, [batch], trial)
        for name in SplitEvents.SET_FOR_A_PASS:  # A checkpoint must not save them as state.
            vars(task).pop(name, None)
        deferred_checks(task).raise_failed()
        whole = _as_numbers(task.finish_evaluation())
    own = {name: add_up(values.drain(), [0.0, 0.0]) for name, values in series.items()}
    parts = options.ranks.gather((own, whole))
    totals, whole = pooled([sums for sums, _ in parts]), parts[0][1]
    means = {name: mean(total) for name, total in totals.items()}
    return means | scores.compute(options.ranks) | whole


def _as_numbers(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """Convert to floats: a task may return tensors or NumPy's numbers, which JSON can't hold."""
    numbers = {}
    for name, value in (values or {}).items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            kind = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise ConfigError(f"The task's '{name}' must be one number, not {kind}.") from None
    return numbers
