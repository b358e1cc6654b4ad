"""runner explain: which columns a model relies on, and where it goes wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from runner.common.files.json_files import FORMAT, strict, write_json
from runner.common.files.paths import as_private_as
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, to_device
from runner.common.types import Batch, Data
from runner.data.array_data import ArrayData, as_arrays
from runner.data.preprocessing import InputColumn
from runner.data.splits import named_sets
from runner.display.explanation import show_explanation
from runner.display.output import Output
from runner.display.text import short_path
from runner.engine.passes import in_halves
from runner.errors import ConfigError, DataError, RunnerError, did_you_mean, warn
from runner.experiment.assembly.classes import positive_id
from runner.experiment.provenance.record import input_paths
from runner.inference.averaging import aligned_batches, load_members
from runner.inference.evaluate import check_split, choose_for_each
from runner.inference.load import Trained
from runner.inference.reopen import Reopened
from runner.store import explanation as stored
from runner.store.bucket import publishing
from runner.store.explanation import Bin, Explanation, Importances, Scores, Segment, Threshold
from runner.tasks import batches
from runner.tasks.losses import ignored_label

_LEAST_PROBABILITY = 1e-15
_BINS = 10
_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_ROWS, _MOST_REPEATS, _MOST_UNNAMED = 10_000, 20, 200
_BATCH_ROWS, _Z_95 = 512, 1.96
_DEFAULT_SEGMENTS = 2
_UNSUPPORTED = (
    "runner explain is for a run that predicts a class, labels or numbers for each row. "
    "For this one, use runner eval."
)
Groups = dict[str, np.ndarray]
"""Each segment's rows, under its name."""
Types = Mapping[str, str]
"""The type of each of the preprocessing's `input_columns`, under its name."""


@runtime_checkable
class Segmented(Protocol):
    """What `--by` needs of a data set's `cells`."""

    def segments(self, wanted: Sequence[str], types: Types) -> dict[str, Groups]:
        """The rows, grouped by each wanted column."""


def explain(
    opened: Reopened,
    output: Output,
    split: str | None,
    by: Sequence[str],
    label: str | None,
    repeats: int | None,
) -> dict[str, object]:
    """Find the explanation, show it, and store it for the report."""
    check_split(split)
    if repeats is not None and repeats < 1:
        raise ConfigError(f"repeats must be at least 1, not {repeats}.")
    members = load_members(opened)
    trained, scorer = members[0], _RowScorer(members, label)
    scored, *_ = for_each = choose_for_each(members, split)
    name = next(iter(named_sets(scored.split, scored.data)))
    data = [named_sets(each.split, each.data)[name] for each in for_each]
    arrays = as_arrays(data[0])
    types = {column.name: column.type for column in _input_columns(trained)}
    groups = _segments(arrays, by, types)  # Catch a misspelt column before the slow work.
    notes, importance = list(trained.notes), None
    with rng.fork_rng(rng.derive_seed(trained.config.settings.seed, "evaluate"), trained.device):
        found = scorer.all_outcomes(data)
        pairs = zip(members, map(as_arrays, data), strict=True)
        tables = [_Table(own, _feature_groups(own, each)) for each, own in pairs if own is not None]
        if tables and all(each.features for each in tables):
            with output.spinner("Shuffling columns") as show:
                importance = _importances(scorer, tables, repeats, show)
        else:
            notes.append("Importance is left out: it needs a table's columns, or a short vector.")
    if scorer.class_weights is not None:
        notes.append(
            "It was trained with class weights, so its probabilities overstate the heavier "
            "classes. Importance uses those weights; the other values don't."
        )
    if importance and not by and isinstance(getattr(arrays, "cells", None), Segmented):
        ranked = (each["column"] for each in importance["columns"])
        usable = [column for column in ranked if types.get(column, "text") != "text"]
        groups = _segments(arrays, usable[:_DEFAULT_SEGMENTS], types)
    explanation: Explanation = {
        "format": FORMAT,
        "weights": trained.weights,
        "step": trained.step,
        "data": scored.title + (f" ({name})" if name != scored.split else ""),
        "rows": len(found),
        "kind": scorer.kind,
        "label": scorer.label,
        "scores": scorer.scores(found),
        "importance": importance,
        "calibration": [],
        "thresholds": [],
        "best_threshold": None,
        "segments": {column: _scored(scorer, found, each) for column, each in groups.items()},
        "notes": notes,
    }
    _add_curves(explanation, found)
    folder = opened.run.folder.path
    if members[1:]:  # The mean's explanation belongs to the sweep, and not to one fold.
        folder, explanation["shown_with"] = folder.parent, folder.name
    show_explanation(output, short_path(folder), explanation)
    file = folder / stored.EXPLANATION_FILE
    try:
        # Segment names are data values.
        with as_private_as(input_paths(opened.config), file), publishing(file):
            write_json(file, {**explanation}, durable=False)
    except RunnerError as error:
        warn(f"The explanation isn't stored, so runner report won't show it. {error}")
    return strict({**explanation, "dir": str(folder)})


@dataclass
class _Outcomes:
    """How each row was predicted, in a few numbers a row however many classes there are.

    Each field is (rows, K), where K is 1 unless several labels or targets are pooled.
    """

    weight: np.ndarray
    """The sample weight, which is 0 for an ignored label."""
    loss: np.ndarray
    """The log loss for classes and labels; the squared error for numbers."""
    error: np.ndarray
    """For classes and labels, 1 if the decision is wrong; for numbers, the absolute error."""
    predicted: np.ndarray
    true: np.ndarray
    """`predicted` and `true` are a probability and its outcome, or a prediction and its target."""

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: np.ndarray) -> "_Outcomes":
        return _Outcomes(*(values[rows] for values in vars(self).values()))

    def mean(self, values: np.ndarray) -> float | None:
        return _ratio((values * self.weight).sum(), self.weight.sum())


class _RowScorer:
    """Runs a model, or averages folds. `label` is the one class, label or target to look at."""

    def __init__(self, members: Sequence[Trained], label: str | None) -> None:
        self.members, self.trained, self.label = members, members[0], label
        self.decoders = [each.make_decoder() for each in members]
        decoder = self.decoders[0]
        if decoder.kind is None or decoder.gives_sequences:
            raise ConfigError(_UNSUPPORTED)
        self.kind: stored.Kind = decoder.kind
        self._names = decoder.target_names if self.kind == "numbers" else decoder.classes
        self._place: int | None = None
        self._is_pooled = False
        self.metric = "rmse" if self.kind == "numbers" else "log_loss"

    @cached_property
    def class_weights(self) -> np.ndarray | None:
        """The loss's weight for each class, or for the positive rows of each label."""
        loss = self.trained.task.loss
        name = "weight" if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else "pos_weight"
        found = getattr(loss, name, None)
        if not isinstance(found, torch.Tensor) or self.kind == "numbers":
            return None
        return found.cpu().double().reshape(-1).numpy()

    def in_metric(self, mean_loss: float) -> float:
        return max(mean_loss, 0) ** 0.5 if self.kind == "numbers" else mean_loss

    def all_outcomes(self, data: Sequence[Data]) -> _Outcomes:
        parts = list(map(self.outcomes, aligned_batches(self.members, data)))
        if not any(part.weight.any() for part in parts):
            raise DataError("No row counts: each has the weight 0, or a label that is ignored.")
        return _Outcomes(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def outcomes(self, same_rows: Sequence[Batch], as_trained: bool = False) -> _Outcomes:
        """Takes a batch for each member. With `as_trained`, the loss's class weights count."""
        device, answers = self.trained.device, []
        for member, decoder, batch in zip(self.members, self.decoders, same_rows, strict=True):
            inputs, target, weight = batches.unpack(to_device(batch, device))
            settings, run = member.config.settings.trainer, partial(decoder.run_model, member.model)
            with torch.no_grad(), autocast(settings.precision, device):
                outputs = list(in_halves(run, inputs, settings.micro_batch))
            answers.append(np.concatenate(list(map(decoder.values, outputs))))
        values = np.mean(answers, axis=0)
        if values.ndim != 2 or not isinstance(target, torch.Tensor):
            raise ConfigError(_UNSUPPORTED)
        if not np.isfinite(values).all():
            raise RunnerError("The model gives NaN or infinity, so there is nothing to explain.")
        if self._place is None and not self._is_pooled:
            self._choose_label(values.shape[1])
        true = target.to_dense().reshape(len(values), -1).cpu().double().numpy()
        weights = np.ones(len(values)) if weight is None else weight.cpu().double().numpy()
        if self.kind == "classes":
            return self._of_classes(values, true, weights, as_trained)
        chosen = slice(None) if self._place is None else [self._place]
        predicted, true = values[:, chosen].astype(float), true[:, chosen]
        weights = np.broadcast_to(weights[:, None], true.shape)
        if self.kind == "numbers":
            error = abs(predicted - true)
            return _Outcomes(weights, error**2, error, predicted, true)
        of_true = true
        if as_trained and self.class_weights is not None:
            of_true = true * np.resize(self.class_weights, values.shape[1])[chosen]
        loss = -of_true * _log(predicted) - (1 - true) * _log(1 - predicted)
        counted = true != self.trained.task.ignore_index
        wrong = (predicted > 0.5) != (true > 0.5)
        return _Outcomes(weights * counted, loss, wrong, predicted, true)

    def _choose_label(self, outputs: int) -> None:
        names = [*(self._names or ())]
        names += map(str, range(len(names), outputs))
        if self.label is not None:
            if self.label not in names:
                raise ConfigError(
                    f"--label is '{self.label}', which the model doesn't predict. "
                    + did_you_mean(self.label, names)
                )
            self._place = names.index(self.label)
        elif outputs == (2 if self.kind == "classes" else 1):
            self._place = positive_id(self.trained.config) if self.kind == "classes" else 0
            self.label = names[self._place]
        self._is_pooled = self._place is None

    def _of_classes(
        self, values: np.ndarray, true: np.ndarray, weights: np.ndarray, as_trained: bool
    ) -> _Outcomes:
        ids = true.argmax(1) if true.shape[1] > 1 else true[:, 0].astype(int)
        counted = (ids >= 0) & (ids < values.shape[1]) & (ids != ignored_label(self.trained.task))
        if as_trained and (by_class := self.class_weights) is not None:
            if len(by_class) == 1:  # A binary loss has only the weight of the second class.
                by_class = np.append(1, by_class)
            weights = weights * by_class[ids * counted]
        rows, chosen = np.arange(len(ids)), values.argmax(1)
        event = chosen if self._place is None else self._place
        loss = -_log(values[rows, ids * counted].astype(float))
        fields = (weights * counted, loss, chosen != ids, values[rows, event], ids == event)
        return _Outcomes(*(each.astype(float)[:, None] for each in fields))

    def scores(self, found: _Outcomes) -> Scores:
        loss, error = found.mean(found.loss), found.mean(found.error)
        scores: Scores = {self.metric: loss and self.in_metric(loss)}
        if self.kind == "numbers":
            scores["mae"] = error
        elif self.kind == "classes" or self.label is not None:  # Most labels are easy negatives.
            scores["accuracy"] = None if error is None else 1 - error
        if self.label is not None:
            scores |= {"predicted": found.mean(found.predicted), "observed": found.mean(found.true)}
        return scores


class _Table(NamedTuple):
    """The rows as one member encodes them."""

    data: ArrayData
    features: dict[str, slice]

    def batch(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part for part in batches.unpack(self.data.take(rows)) if part is not None)

    def mixed(self, batch: Batch, others: Batch, column: str) -> Batch:
        """A copy of the batch, with that column from the other rows."""
        inputs = batch[0].clone()
        if features := self.features.get(column):
            inputs[:, features] = others[0][:, features]
        return inputs, *batch[1:]


def _input_columns(trained: Trained) -> Sequence[InputColumn]:
    return (trained.preprocessing.input_columns if trained.preprocessing else None) or []


def _feature_groups(data: ArrayData, trained: Trained) -> dict[str, slice]:
    """Each column's features. Empty unless a row is one vector."""
    columns = _input_columns(trained)
    inputs = batches.unpack(data.take(torch.arange(1)))[0]
    if not (isinstance(inputs, torch.Tensor) and inputs.dim() == 2) or inputs.is_sparse:
        return {}
    if columns:
        return {column.name: column.features for column in columns}
    count = inputs.shape[1] if inputs.shape[1] <= _MOST_UNNAMED else 0
    return {f"x[{place}]": slice(place, place + 1) for place in range(count)}


def _importances(
    scorer: _RowScorer,
    tables: Sequence[_Table],
    repeats: int | None,
    show: Callable[[str], None],
) -> Importances | None:
    """How much the loss grows as each column is shuffled among the rows. None if no row counts."""
    shuffler = rng.generator(scorer.trained.config.settings.seed, "explain")
    groups = list(dict.fromkeys(column for table in tables for column in table.features))
    rows = torch.randperm(len(tables[0].data), generator=shuffler)[:_MOST_ROWS].sort().values
    repeats = repeats or min(_MOST_REPEATS, -(-_MOST_ROWS // len(rows)))
    orders = [rows[torch.randperm(len(rows), generator=shuffler)] for _ in range(repeats)]
    parts = []
    for first in range(0, len(rows), _BATCH_ROWS):
        some = slice(first, first + _BATCH_ROWS)
        same_rows = [table.batch(rows[some]) for table in tables]
        plain = scorer.outcomes([(x.clone(), *rest) for x, *rest in same_rows], as_trained=True)
        growth = np.zeros((len(plain), len(groups)))
        for repeat, order in enumerate(orders):
            others = [table.batch(order[some]) for table in tables]
            for place, column in enumerate(groups):
                each = zip(tables, same_rows, others, strict=True)
                mixed = [table.mixed(own, other, column) for table, own, other in each]
                loss = scorer.outcomes(mixed, as_trained=True).loss
                growth[:, place] += ((loss - plain.loss) * plain.weight).sum(1) / repeats
            show(f"{(first + len(plain) * (repeat + 1) / repeats) / len(rows):.0%}")
        parts.append((plain.weight.sum(1), (plain.loss * plain.weight).sum(1), growth))
    weights, losses, growth = map(np.concatenate, zip(*parts, strict=True))
    if not (total := weights.sum()):
        return None
    base, means = losses.sum() / total, growth.sum(0) / total
    margins = _Z_95 * np.linalg.norm(growth - np.outer(weights, means), axis=0) / total
    lows, highs = means - margins, means + margins

    def increase(grown: float) -> float:
        return float(scorer.in_metric(base + grown) - scorer.in_metric(base))

    columns: list[stored.Importance] = [
        {"column": name, "increase": increase(mean), "low": increase(low), "high": increase(high)}
        for name, mean, low, high in zip(groups, means, lows, highs, strict=True)
    ]
    columns.sort(key=lambda column: -column["increase"])
    return {"metric": scorer.metric, "rows": len(rows), "repeats": repeats, "columns": columns}


def _add_curves(explanation: Explanation, found: _Outcomes) -> None:
    kind, is_pooled = explanation["kind"], explanation["label"] is None
    if kind == "numbers" and is_pooled:
        explanation["notes"].append(
            "The targets are pooled, whatever their units. Explain one with --label COLUMN."
        )
        return
    counted = found[found.weight > 0]
    explanation["calibration"], scores = _calibration(counted, kind != "numbers")
    explanation["scores"] |= scores
    if kind != "numbers":
        rows, best = _thresholds(counted, is_top_class=is_pooled and kind == "classes")
        explanation["thresholds"], explanation["best_threshold"] = rows, best


def _calibration(counted: _Outcomes, are_probabilities: bool) -> tuple[list[Bin], Scores]:
    """Probabilities fall in bins of equal width, and numbers in bins of equal count."""
    edges = np.arange(_BINS + 1) / _BINS
    edges = edges if are_probabilities else np.quantile(counted.predicted, edges)
    places = np.searchsorted(edges[1:-1], counted.predicted)
    bins, gap = [], 0.0
    for place in np.unique(places):
        part = counted[places == place]
        predicted, observed = part.mean(part.predicted) or 0.0, part.mean(part.true) or 0.0
        low, high = edges[place : place + 2].tolist()
        bins.append(Bin(low=low, high=high, rows=len(part), predicted=predicted, observed=observed))
        gap += part.weight.sum() * abs(predicted - observed)
    return bins, {"calibration_error": _ratio(gap, counted.weight.sum())}


def _thresholds(counted: _Outcomes, is_top_class: bool) -> tuple[list[Threshold], float | None]:
    """Precision and recall at the usual thresholds and at the best for F1, and that best one.

    With `is_top_class`, every row has one true class, and only the likeliest is predicted.
    """
    order = np.argsort(-counted.predicted, kind="stable")
    falling, weights = counted.predicted[order], counted.weight[order]
    flagged = np.append(0, weights.cumsum())
    hits = np.append(0, (weights * counted.true[order]).cumsum())
    wanted = flagged[-1] if is_top_class else hits[-1]

    def at(threshold: float) -> Threshold:
        count = np.searchsorted(-falling, -threshold, side="right")
        return {
            "threshold": threshold,
            "precision": _ratio(hits[count], flagged[count]),
            "recall": _ratio(hits[count], wanted),
            "f1": _ratio(2 * hits[count], flagged[count] + wanted),
            "flagged": float(flagged[count] / flagged[-1]),
        }

    best = None
    if wanted and not is_top_class:
        counts = np.flatnonzero(np.diff(falling, append=-1)) + 1  # Ties stay together.
        count = counts[np.argmax(hits[counts] / (flagged[counts] + wanted))]
        best = _roundest(falling[count] if count < len(falling) else 0.0, falling[count - 1])
    return [at(each) for each in sorted({*_THRESHOLDS, *filter(None, [best])})], best


def _roundest(low: float, high: float) -> float:
    """A short number between the two, so that the threshold works the same when typed in."""
    middle = float(low + high) / 2
    shortened = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((each for each in shortened if low < each < high), middle)


def _segments(data: ArrayData | None, by: Sequence[str], types: Types) -> dict[str, Groups]:
    if not by:
        return {}
    if data is None or not isinstance(data.cells, Segmented):
        raise ConfigError("--by names a column of a table, and this run's data is no table.")
    return data.cells.segments(by, types)


def _scored(scorer: _RowScorer, found: _Outcomes, groups: Groups) -> list[Segment]:
    return [
        {"segment": name, "rows": len(rows), "scores": scorer.scores(found[rows])}
        for name, rows in groups.items()
    ]


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
