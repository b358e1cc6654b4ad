"""Finds the explanation of a run, shows it, and stores it for the report."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from runner.common.files.atomic import FORMAT, as_private_as, strict, write_json
from runner.common.tensors import rng
from runner.data.array_data import ArrayData, as_arrays
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Splits, named_sets
from runner.display.explanation import show_explanation
from runner.display.output import Output
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError, RunnerError, warn
from runner.experiment.assembly.data import make_loaders
from runner.experiment.provenance.record import input_paths
from runner.inference.eval_data import choose_data
from runner.inference.explain.curves import calibration, thresholds
from runner.inference.explain.importance import feature_groups, importances
from runner.inference.explain.outcomes import Judge, Outcomes
from runner.inference.inputs import stored_preprocessing
from runner.inference.load import load
from runner.inference.reopen import Reopened
from runner.store.explanation import EXPLANATION_FILE, Explanation, Importances, Segment

_DEFAULT_SEGMENTS = 2
Groups = dict[str, np.ndarray]
"""Each segment's rows, under its name."""


@runtime_checkable
class Segmented(Protocol):
    """What `--by` needs of a data set's `cells`."""

    def segments(self, wanted: Sequence[str], types: Mapping[str, str]) -> dict[str, Groups]:
        """The rows, grouped by each wanted column. `types` are those of the `input_columns`."""


@dataclass
class Question:
    """The options of `runner explain`."""

    split: str | None = None
    weights: str | None = None
    by: Sequence[str] = ()
    label: str | None = None
    repeats: int | None = None


def explain(opened: Reopened, output: Output, asked: Question) -> dict[str, object]:
    if asked.split not in (None, "val", "test"):
        raise ConfigError(f"split must be val or test, not {asked.split!r}.")
    if asked.repeats is not None and asked.repeats < 1:
        raise ConfigError(f"repeats must be at least 1, not {asked.repeats}.")
    trained = load(opened.run, opened.config, asked.weights)
    preprocessing = stored_preprocessing(trained)
    judge = Judge(trained, preprocessing.target_names if preprocessing else None, asked.label)
    scored = choose_data(opened, trained, asked.split)
    name, data = next(iter(named_sets(scored.split, scored.data).items()))
    arrays = as_arrays(data)
    groups = _segments(arrays, preprocessing, asked.by)  # First, as a name may be misspelt.
    notes, importance = list(trained.notes), None
    with rng.fork_rng(rng.derive_seed(trained.config.settings.seed, "evaluate"), trained.device):
        found = _all_outcomes(judge, Splits(None, val=data))
        if arrays is not None and (features := feature_groups(arrays, preprocessing)):
            with output.spinner("Shuffling columns") as show:
                importance = importances(
                    judge, arrays, features, asked.repeats, lambda share: show(f"{share:.0%}")
                )
        else:
            notes.append("Importance is left out: it needs a table's columns, or a short vector.")
    if judge.class_weights is not None:
        notes.append(
            "It was trained with class weights, so its probabilities overstate the heavier "
            "classes. Importance uses those weights; the other values don't."
        )
    if importance and not asked.by and isinstance(getattr(arrays, "cells", None), Segmented):
        groups = _segments(arrays, preprocessing, _leading(importance, preprocessing))
    explanation: Explanation = {
        "format": FORMAT,
        "weights": trained.weights,
        "step": trained.step,
        "data": scored.title + (f" ({name})" if name != scored.split else ""),
        "rows": len(found),
        "kind": judge.kind,
        "label": judge.label,
        "scores": judge.scores(found),
        "importance": importance,
        "calibration": [],
        "thresholds": [],
        "best_threshold": None,
        "segments": {column: _scored(judge, found, each) for column, each in groups.items()},
        "notes": notes,
    }
    _add_curves(explanation, found)
    show_explanation(output, opened.run.folder.shown, explanation)
    file = opened.run.folder.path / EXPLANATION_FILE
    try:
        with as_private_as(input_paths(opened.config), file):  # Segments are the data's values.
            write_json(file, {**explanation}, durable=False)
    except RunnerError as error:
        warn(f"The explanation isn't stored, so runner report won't show it. {error}")
    return strict({**explanation, "dir": str(opened.run.folder.path)})


def _all_outcomes(judge: Judge, held_out: Splits) -> Outcomes:
    trained = judge.trained
    with closing(make_loaders(held_out, trained.config, trained.device, Ranks())["val"]) as loader:
        parts = [judge.outcomes(batch) for batch, rows in loader.micro_batches(0) if rows]
    if not any(part.weight.any() for part in parts):
        raise DataError("No row counts: each has the weight 0, or a label that is ignored.")
    return Outcomes.joined(parts)


def _add_curves(explanation: Explanation, found: Outcomes) -> None:
    kind, is_pooled = explanation["kind"], explanation["label"] is None
    if kind == "numbers" and is_pooled:
        explanation["notes"].append(
            "The targets are pooled, whatever their units. Explain one with --label COLUMN."
        )
        return
    explanation["calibration"], scores = calibration(found, kind != "numbers")
    explanation["scores"] |= scores
    if kind != "numbers":
        rows, best = thresholds(found, all_have_one=is_pooled and kind == "classes")
        explanation["thresholds"], explanation["best_threshold"] = rows, best


def _types(preprocessing: Preprocessing | None) -> dict[str, str]:
    columns = preprocessing.input_columns if preprocessing else None
    return {column.name: column.type for column in columns or ()}


def _leading(importance: Importances, preprocessing: Preprocessing | None) -> list[str]:
    types, names = _types(preprocessing), (each["column"] for each in importance["columns"])
    return [name for name in names if types.get(name, "text") != "text"][:_DEFAULT_SEGMENTS]


def _segments(
    data: ArrayData | None, preprocessing: Preprocessing | None, columns: Sequence[str]
) -> dict[str, Groups]:
    if not columns:
        return {}
    if data is None or not isinstance(data.cells, Segmented):
        raise ConfigError("--by names a column of a table, and this run's data is no table.")
    return data.cells.segments(columns, _types(preprocessing))


def _scored(judge: Judge, found: Outcomes, groups: dict[str, np.ndarray]) -> list[Segment]:
    return [
        {"segment": name, "rows": len(rows), "scores": judge.scores(found[rows])}
        for name, rows in groups.items()
    ]
