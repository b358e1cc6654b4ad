"""Runs and their curves as pandas DataFrames."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files.addresses import with_addresses
from runner.errors import import_extra, warn
from runner.results import query
from runner.results.compare import differing_settings, keys_of
from runner.results.curves import read_curves, seconds_curve
from runner.results.entries import RunEntry, RunOrSweep, read_entries
from runner.results.find import folders_to_list, locate
from runner.store.timing import PHASES

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_TEXTS = ("id", "name", "kind", "status", "dir", "note")
_COSTS = ("seconds", "samples_per_second", *(f"{phase}_seconds" for phase in PHASES))


def runs(*conditions: str | Path, trials: bool = False) -> DataFrame:
    """As `runner ls`, with its folders and conditions: a row for each run, sweep or trial."""
    pandas = import_extra("pandas", "pandas")
    places, wanted = query.split_words(list(map(str, conditions)))
    found = read_entries(folders_to_list(places, trials, "curves"))
    entries = query.sort(query.select(found, wanted), "age")
    settings = [e.settings | e.options if isinstance(e, RunEntry) else {} for e in entries]
    scores = [_scores(entry) for entry in entries]
    rows = [
        a | b | with_addresses(_about(entry))
        for entry, a, b in zip(entries, settings, scores, strict=True)
    ]
    numbers = list(dict.fromkeys(["best", *(name for row in scores for name in row), *_COSTS]))
    first = [*_TEXTS[:4], "created", "steps", "epochs", *keys_of(differing_settings(entries))]
    columns = dict.fromkeys([*first, *numbers, *_TEXTS, "tags", *keys_of(settings)])
    # As objects, so that a missing value doesn't turn a setting's integers into floats.
    frame = pandas.DataFrame(rows, columns=list(columns), dtype=object)
    frame = frame.apply(_typed).astype(dict.fromkeys(numbers, float))
    frame["created"] = pandas.to_datetime(frame["created"], utc=True)
    _warn_of_damage(entries)
    return frame


def history(run: str | Path = "last") -> DataFrame:
    """A row for each step at which a run recorded something, and a column for each metric.

    For a sweep, the rows of all its trials, each with its `trial` and the swept settings.
    """
    pandas = import_extra("pandas", "pandas")
    [entry] = read_entries([locate(str(run))], check_alone=False)
    members = [entry] if isinstance(entry, RunEntry) else entry.read_trials()
    keys = [] if isinstance(entry, RunEntry) else entry.swept_keys
    parts, labels = [], []
    for member in members:
        curves = {"seconds": seconds_curve(member)} | read_curves(member)
        # The test's values have a line of their own, at the last step.
        series = {n: pandas.Series(y, x).groupby(level=0).last() for n, (x, y) in curves.items()}
        part = pandas.DataFrame(series).dropna(how="all", subset=list(curves)[1:])
        parts.append(part.sort_index().rename_axis("step").reset_index())
        labels += [[member.path.name, *map(member.group_settings.get, keys)]] * len(part)
    _warn_of_damage([entry, *members])
    frame = pandas.concat(parts or [pandas.DataFrame()], ignore_index=True)
    frame = frame.reindex(columns=list(dict.fromkeys(["step", "epoch", "seconds", *frame])))
    frame = frame.astype({"step": "int64", "epoch": "int64"}, errors="ignore")
    if isinstance(entry, RunEntry):
        return frame
    which = pandas.DataFrame(labels, None, ["trial", *keys], object).apply(_typed)
    which["trial"] = pandas.to_numeric(which["trial"].astype(object), errors="coerce")
    return which.rename(columns=lambda key: f"{key} (setting)" if key in frame else key).join(frame)


def _about(entry: RunOrSweep) -> dict[str, object]:
    created = datetime.fromtimestamp(entry.created, UTC)
    about = {"id": entry.id, "name": entry.name, "kind": entry.kind, "created": created}
    about |= {key: entry.result[key] for key in ("status", "dir")}
    if isinstance(entry, RunEntry):
        about |= {"steps": entry.steps, "epochs": entry.epochs}
    return about | {"tags": entry.tags, "note": entry.note}


def _scores(entry: RunOrSweep) -> dict[str, object]:
    """The monitor's best value, each metric's last and at the best weights, and the costs."""
    scores: dict[str, object] = {"best": entry.best and entry.best["value"]}
    if isinstance(entry, RunEntry):
        scores |= entry.metrics | {f"{k} at best": v for k, v in entry.metrics_at_best().items()}
    elif entry.best:
        scores[f"{entry.best['metric']} at best"] = entry.best["value"]
    return scores | entry.costs


def _typed(column: Series) -> Series:
    """The column in NumPy's type for its values, or in a nullable one if integers are missing."""
    kinds = set(map(type, column.dropna()))
    if kinds in ({int}, {bool}) and column.hasnans:
        return column.convert_dtypes()
    if list in kinds:  # A tuple can be grouped by.
        return column.map(lambda value: tuple(value) if isinstance(value, list) else value)
    return column.infer_objects()


def _warn_of_damage(entries: Sequence[RunOrSweep]) -> None:
    for note in dict.fromkeys(note for entry in entries for note in entry.notes):
        warn(note)
